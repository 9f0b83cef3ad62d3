import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoTokenizer, BertTokenizer

from framework.core import ConfigError
from tests.support import oracle
from tests.support.gpt3 import CHINESE, modelscope, single_model, write_gpt3, write_sharded_gpt3
from tests.support.runs import logged, read_log

ROWS = [{"src_txt": "今天天气很好", "tgt_txt": "我们去北京大学吧"}, {"src_txt": "北京", "tgt_txt": "大学。"}]
DOCUMENTS = [{"src_txt": CHINESE}]
IDS = torch.arange(5, 45)[None]
SHORT = {"evaluation.generation.max_new_tokens": 12}


def tokens(trainer):
    sequences = [row.sequences[0] for row in trainer.data.train.examples]
    return [(one.input_ids[~one.trained].tolist(), one.input_ids[one.trained].tolist()) for one in sequences]


def test_a_single_file_model_trains_as_in_modelscope(make):
    options = {"train.optimizer": {"type": "SGD", "lr": 0.1, "options": {"grad_clip": None}}}
    trainer = make("nlp-gpt3", ROWS, options, model=write_gpt3("gpt3"), work_dir="run")
    bert = BertTokenizer.from_pretrained("gpt3")
    expected = [(bert.encode(row["src_txt"])[:-1], bert.encode(row["tgt_txt"])[1:]) for row in ROWS]
    assert tokens(trainer) == expected

    model = single_model()
    logits = [model(torch.tensor([src + tgt])).logits[0, len(src) - 1 : -1] for src, tgt in expected]
    loss = F.cross_entropy(torch.cat(logits), torch.tensor([token for _, tgt in expected for token in tgt]))
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()

    trainer.train()
    assert logged(trainer, "loss") == pytest.approx([loss.item()], rel=1e-5)
    assert logged(trainer, "packing", "start") == ["tree"]
    torch.testing.assert_close(oracle.load("run/output")(IDS).logits, model(IDS).logits, rtol=1e-4, atol=1e-5)
    assert dict(AutoTokenizer.from_pretrained("run/output")("北京")) == {
        "input_ids": expected[1][0],
        "attention_mask": [1] * 3,
    }


@pytest.mark.parametrize(("shards", "settings"), [(1, {"bias_gelu_fusion": False}), (2, {}), (4, {})])
def test_shards_give_modelscopes_logits(shards, settings, make):
    logits = write_sharded_gpt3("gpt3", shards, **settings)
    megatron = {"world_size": 1, "tensor_model_parallel_size": 1, "checkpoint_tensor_model_parallel_size": shards}
    trainer = make("nlp-gpt3", ROWS, {"megatron": megatron, "model.type": "gpt3"}, model="gpt3")
    torch.testing.assert_close(trainer.model(IDS).logits, logits(IDS))


@pytest.mark.slow
@pytest.mark.parametrize("start", ["gpt3", "run/output", "run/output/adapter"])
def test_the_jieba_tokenizer_is_modelscopes_also_after_an_export(start, make):
    write_sharded_gpt3("gpt3", 2)
    make("nlp-gpt3", ROWS, {"model.lora": {"r": 2}}, model="gpt3", work_dir="run").train()
    theirs = modelscope().tokenizer.JiebaBPETokenizer("gpt3/tokenizer.json")
    whole = theirs.tokenize(CHINESE)
    assert whole != theirs.tokenize(CHINESE, is_code=True)
    expected = [(theirs.tokenize(row["src_txt"]), [*theirs.tokenize(row["tgt_txt"]), theirs.sep_token]) for row in ROWS]
    trainer = make("nlp-gpt3", ROWS + DOCUMENTS, model=start)
    assert tokens(trainer) == [*expected, (whole[:1], [*whole[1:], theirs.sep_token])]
    trainer.train()
    assert 0 < logged(trainer, "loss")[0] < 20


@pytest.mark.slow
def test_rows_with_targets_are_generated_and_others_run_forward(make, capsys):
    options = SHORT | {"train.optimizer.lr": 2e-2, "train.max_iters": 60, "evaluation.period.interval": 60}
    trainer = make("nlp-gpt3", ROWS, options, model=write_gpt3("gpt3"), eval_dataset={"qa": ROWS, "poems": DOCUMENTS})
    trainer.train()
    (line,) = read_log(trainer.work_dir, "eval")
    assert (line["qa/rouge-l"], line["qa/bleu-4"]) == pytest.approx((1, 1))
    assert [key for key in line if key.startswith("poems/")] == ["poems/loss", "poems/ppl"]
    assert "no metric" not in capsys.readouterr().err


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def set_in_config(**settings):
    path = Path("gpt3/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


SECOND = Path("gpt3/model/mp_rank_01_model_states.pt")


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (Path("gpt3/model/mp_rank_00_model_states.pt").unlink, {}, "mp_rank_00_model_states.pt is missing"),
        (SECOND.unlink, {}, "Is a shard missing"),
        (SECOND.unlink, {"megatron.checkpoint_tensor_model_parallel_size": 2}, "the model's folder has 1"),
        (lambda: SECOND.write_bytes(SECOND.read_bytes()[:999]), {}, "mp_rank_01_model_states.pt is damaged"),
        (lambda: torch.save({"module": Payload()}, SECOND), {}, "loading that would run code"),
        (Path("gpt3/tokenizer.json").unlink, {}, "neither vocab.txt nor tokenizer.json"),
        (lambda: set_in_config(num_hidden_layers=3), {}, "it lacks 12 of the weights"),
        (lambda: set_in_config(num_hidden_layers=1), {}, "leaves no place"),
        (lambda: set_in_config(apply_residual_connection_post_layernorm=True), {}, "cannot express"),
    ],
)
def test_a_broken_folder_is_named(damage, options, message, make):
    write_sharded_gpt3("gpt3", 2)
    damage()
    with pytest.raises(ConfigError, match=message):
        make("nlp-gpt3", ROWS, options, model="gpt3").train()
    assert not Path("ran").exists()
