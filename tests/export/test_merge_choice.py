"""QLoRA's merged export is the better of its two merges, which plain peft and bitsandbytes make here."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from framework.export.from_adapter import merge_adapter
from framework.export.from_checkpoint import export_checkpoint
from framework.export.merge_choice import _loss
from framework.models import EmbeddingSource, RerankerSource
from framework.run.merge_rows import merge_rows, read_sequence
from tests.support import online, oracle, sentences, tiny
from tests.support.runs import chats, judged, pairs

NF4 = {"model.lora": {"r": 4}, "model.quantization": "nf4"}
ROWS = chats(2)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A model that knows the rows, and so has something to lose by quantizing."""
    model = tiny.model()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(25):
        oracle.gradients(oracle.sft_loss(model, tiny.tokenizer(), ROWS), model)
        optimizer.step()
    folder = tmp_path_factory.mktemp("fitted")
    for part in (model, tiny.tokenizer()):
        part.save_pretrained(folder)
    return str(folder)


def both_merges(load, adapter):
    bases = {"original": load(), "quantized": load()}
    for name, weight in bases["quantized"].named_parameters():
        if name.endswith("_proj.weight"):
            weight.data = dequantize_4bit(*quantize_4bit(weight.data, quant_type="nf4"))
    return {name: PeftModel.from_pretrained(base, adapter).merge_and_unload() for name, base in bases.items()}


@pytest.mark.slow
@pytest.mark.parametrize(("winner", "rate", "epochs"), [("original", 1e-5, 1), ("quantized", 0.02, 12)])
def test_every_export_is_the_merge_with_the_lower_loss(winner, rate, epochs, make, fitted, saved):
    base = fitted if winner == "original" else saved()
    options = {"model.name_or_path": base, "train.optimizer.lr": rate, "train.max_epochs": epochs}
    (trainer := make("sft", ROWS, NF4 | options | {"train.checkpoint.period.interval": epochs})).train()
    output = trainer.folder.output
    merges = both_merges(lambda: oracle.load(base), output / "adapter")
    assert min(merges, key=lambda name: oracle.sft_loss(merges[name], tiny.tokenizer(), ROWS)) == winner
    torch.testing.assert_close(oracle.load(output).state_dict(), merges[winner].state_dict())
    assert f"the {winner} weights" in (output / "README.md").read_text()
    expected = load_file(output / "model.safetensors")
    merged_adapter = merge_adapter(output / "adapter", "from-adapter")
    shutil.rmtree(output)
    for folder in (merged_adapter, export_checkpoint(trainer.work_dir, "from-checkpoint")):
        torch.testing.assert_close(load_file(Path(folder, "model.safetensors")), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_the_config_can_name_the_weights(make, fitted):
    options = {"model.name_or_path": fitted, "train.export.merge_into": "quantized", "train.optimizer.lr": 1e-5}
    (trainer := make("sft", ROWS, NF4 | options)).train()
    merges = both_merges(lambda: oracle.load(fitted), trainer.folder.output / "adapter")
    torch.testing.assert_close(oracle.load(trainer.folder.output).state_dict(), merges["quantized"].state_dict())


@pytest.mark.slow
def test_a_reward_models_merges_are_compared_on_its_validation_pairs(make, saved, capsys):
    held_out = pairs(3, seed=1)
    options = {"train.optimizer.lr": 0.02, "train.max_epochs": 3, "train.checkpoint.period.interval": 3}
    (trainer := make("reward", pairs(2), NF4 | options, eval_dataset=held_out)).train()
    printed = "".join(capsys.readouterr())
    adapter = trainer.folder.output / "adapter"
    merges = both_merges(lambda: AutoModelForSequenceClassification.from_pretrained(saved(), num_labels=1), adapter)
    dialogues = [row["prompt"] + row[side] for row in held_out for side in ("chosen", "rejected")]
    inputs = tiny.tokenizer().apply_chat_template(dialogues, padding=True, return_tensors="pt")
    for name, model in merges.items():
        chosen, rejected = model(**inputs).logits.view(-1, 2).unbind(1)
        assert f"{-torch.nn.functional.logsigmoid(chosen - rejected).mean():.4f} with the {name}" in printed


def sampled_texts(trainer):
    rows = merge_rows(trainer.objective)
    return sorted([trainer.tokenizer.decode(read_sequence(text).input_ids) for text in row] for row in rows)


def test_only_desirable_answers_are_compared(make):
    texts = sampled_texts(make("kto", judged(3), NF4))
    assert sorted(row[0].split("user\n")[-1][0] for row in texts) == ["0", "2"]


def test_a_prompt_without_an_answer_counts_as_a_document(make):
    options = {"train.rewards": {"type": "regex", "pattern": "a"}, "train.rollout": online.ROLLOUT}
    rows = merge_rows(make("grpo", online.prompts(2), NF4 | options).objective)
    assert [read_sequence(text).trained.all() for (text,) in rows] == [True, True]


def test_a_rerankers_best_document_comes_before_its_worst(make):
    start = sentences.save_for_pairs("start", "qwen3")
    row = {"query": "the", "documents": ["plan", "north", "list"], "labels": [0.5, 1, 0]}
    trainer = make("reranker", [row], NF4 | {"model.name_or_path": start})
    (texts,) = sampled_texts(trainer)
    assert [("north" in text, "list" in text) for text in texts] == [(True, False)] * 2 + [(False, True)] * 2


def test_the_losses_of_rerankers_and_embedding_models_favour_the_right_order(encoder):
    reranker = RerankerSource(sentences.save_for_pairs("start", "qwen3"))
    yes_then_no = torch.tensor([-0.1, -2.0, -3.0, -0.1])
    assert float(_loss(reranker, [yes_then_no])) == pytest.approx(math.log1p(math.exp(-4.8)), abs=1e-6)
    right, wrong = ([torch.eye(2)[list(pair)] for pair in rows] for rows in ([(0, 0), (1, 1)], [(0, 1), (1, 0)]))
    assert [float(_loss(EmbeddingSource(encoder()), rows)) for rows in (right, wrong)] == pytest.approx(
        [0, 20], abs=1e-6
    )
