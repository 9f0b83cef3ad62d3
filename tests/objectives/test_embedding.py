"""Whole steps of the embedding trainer, against sentence-transformers."""

import json
from pathlib import Path

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules

from framework import UserError
from framework.data import Batch
from tests.support import oracle, sentences
from tests.support.memory import PeakMemory
from tests.support.runs import ONE_STEP, KillBefore, Killed, assert_step_matches, first_step, logged, read_log, weights
from tests.support.sentences import classed, embed, scored, triples


def peer_step(model, loss, columns, labels=None):
    value = loss([model.preprocess(column) for column in columns], labels)
    return value.item(), oracle.gradients(value, model[0].model)


def columns_of(rows):
    return [[row["query"] for row in rows], [row["positive"] for row in rows], [row["negatives"][0] for row in rows]]


def vectors_of(trainer):
    trainer.engine.load().strategy.eval()
    return trainer.evaluation_step(Batch(trainer.data.train.examples))["embeddings"]


@pytest.mark.slow_except("40-bert", "40-qwen3")
@pytest.mark.parametrize("family", sentences.FAMILIES)
@pytest.mark.parametrize("max_tokens", [4096, 40])
def test_a_step_matches_the_peers(family, max_tokens, embedding, encoder):
    rows, model = triples(5), sentences.peer(encoder(family), "lasttoken" if family in sentences.DECODERS else "mean")
    loss = losses.MatryoshkaLoss(model, losses.MultipleNegativesRankingLoss(model), [8, 32, 16], [0.5, 1, 2])
    options = {"train.loss.mrl_dims": {"8": 0.5, "32": 1, "16": 2}, "train.dataloader.max_tokens": max_tokens}
    trainer = embedding(rows, ONE_STEP | options, family)
    assert_step_matches(trainer, peer_step(model, loss, columns_of(rows)))
    assert read_log(trainer.work_dir, "start")[0]["packing"] == ("padded" if family == "mpnet" else "tree")


@pytest.mark.slow_except("40-cosent-*")
@pytest.mark.parametrize(
    ("kind", "peer_loss", "levels"),
    [
        ("cosine_similarity", losses.CosineSimilarityLoss, 4),
        ("cosent", losses.CoSENTLoss, 4),
        ("contrastive", losses.ContrastiveLoss, 2),
        ("online_contrastive", losses.OnlineContrastiveLoss, 2),
    ],
)
@pytest.mark.parametrize("max_tokens", [4096, 40])
def test_paired_losses_match_the_peers(kind, peer_loss, levels, max_tokens, embedding, encoder):
    rows, model = scored(9, levels), sentences.peer(encoder(), "cls")
    columns = [[row[name] for row in rows] for name in ("sentence1", "sentence2")]
    loss = losses.MatryoshkaLoss(model, peer_loss(model), [32, 4])
    expected = peer_step(model, loss, columns, torch.tensor([row["score"] for row in rows]))
    section = {"type": kind, "mrl_dims": [4, 32], "score_range": [1, 5]}
    options = {"train.loss": section, "model.pooling": "cls", "train.dataloader.max_tokens": max_tokens}
    assert_step_matches(
        embedding([row | {"score": 1 + 4 * row["score"]} for row in rows], ONE_STEP | options), expected
    )


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.usefixtures("no_probe")
def test_the_second_pass_replays_the_firsts_dropout(recompute, embedding):
    options = {"train.dataloader.max_tokens": 40, "train.activation_checkpointing": recompute}
    trainer = embedding(triples(6), ONE_STEP | options, hidden_dropout_prob=0.3, attention_probs_dropout_prob=0.3)
    passes = {False: [], True: []}
    trainer.engine.load().packed.register_forward_hook(
        lambda _, __, output: passes[output.requires_grad].append(output.detach())
    )
    loss, _ = first_step(trainer)
    assert len(passes[True]) > 3
    torch.testing.assert_close(passes[True], passes[False], rtol=1e-5, atol=1e-6)
    assert abs(loss - first_step(embedding(triples(6), ONE_STEP))[0]) > 1e-2


@pytest.mark.slow_except("left-bert")
@pytest.mark.parametrize("family", ["bert", "roberta", "mpnet", "llama"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_text_has_the_vector_that_it_has_alone(family, side, embedding, encoder):
    texts = ["a", "a <pad> inside" if "bert" in family else "a few", "a much longer one " * 8, "a much longer"]
    trainer = embedding([{"query": texts[0], "positive": texts[1], "negatives": texts[2:]}], None, family)
    trainer.tokenizer.padding_side = side
    model = sentences.peer(encoder(family), "lasttoken" if family == "llama" else "mean", [modules.Normalize()])
    torch.testing.assert_close(vectors_of(trainer), embed(model, texts))


FOLDERS = {
    "dense": ("bert", {"pooling": "cls", "layers": lambda: [modules.Dense(32, 12), modules.Normalize()]}),
    "residual": ("bert", {"layers": lambda: [modules.Dense(32, 12, False, torch.nn.GELU(), use_residual=True)]}),
    "prompt not pooled": ("xlm-roberta", {"include_prompt": False, "pooling": ["weightedmean", "max", "cls"]}),
    "cut": ("bert", {"pooling": "mean_sqrt_len_tokens", "truncate_dim": 20}),
    "decoder": ("qwen3", {"pooling": "lasttoken"}),
    "chat": ("qwen3", {"pooling": "lasttoken", "chat": True}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FOLDERS)
@pytest.mark.parametrize("lora", [None, {"r": 4}])
def test_a_folder_brings_its_settings_and_the_export_keeps_them(name, lora, embedding, encoder):
    family, settings = FOLDERS[name]
    settings = settings | {"layers": settings.get("layers", list)(), "prompts": {"query": "ask: ", "document": "say "}}
    model = sentences.peer(encoder(family), **settings)
    model.max_seq_length = 60
    model.save("folder", create_model_card=False)
    rows = [*triples(3, 0), {"query": "north " * 30, "positive": "plan " * 30}]

    def theirs(folder):
        loaded = SentenceTransformer(folder, device="cpu")
        pairs = [(loaded.encode_query(row["query"]), loaded.encode_document(row["positive"])) for row in rows]
        return torch.stack([torch.from_numpy(vector) for pair in pairs for vector in pair])

    options = {"preprocessor.overflow": "truncate", "train.optimizer.lr": 1e-2, "model.lora": lora}
    trainer = embedding(rows, options | {"model.name_or_path": "folder"})
    torch.testing.assert_close(before := vectors_of(trainer), theirs("folder"), rtol=1e-4, atol=1e-5)
    trainer.train()
    assert (vectors_of(trainer) - before).abs().max() > 1e-2
    for folder in ["output", "output/adapter"] if lora else ["output"]:
        path = f"{trainer.work_dir}/{folder}"
        torch.testing.assert_close(theirs(path), vectors_of(trainer), rtol=1e-4, atol=1e-5)
        again = embedding(rows, {"preprocessor.overflow": "truncate", "model.name_or_path": path})
        torch.testing.assert_close(vectors_of(again), vectors_of(trainer), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", ["roberta", "llama"])
def test_a_plain_models_export_has_the_configs_pooling_and_prompts(family, embedding):
    rows, options = scored(4), {"train.loss.type": "cosent", "model.default_prompt": "text: ", "model.pooling": "last"}
    trainer = embedding(rows, options, family)
    trainer.train()
    loaded = SentenceTransformer(f"{trainer.work_dir}/output", device="cpu")
    texts = [row[name] for row in rows for name in ("sentence1", "sentence2")]
    torch.testing.assert_close(loaded.encode(texts, convert_to_tensor=True), vectors_of(trainer), rtol=1e-4, atol=1e-5)
    assert loaded.prompts[loaded.default_prompt_name] == "text: "
    assert loaded.max_seq_length == (199 if family == "roberta" else 8192)


@pytest.mark.slow
def test_classmates_change_by_epoch_and_a_resumed_run_gets_the_same(embedding):
    options = {
        "train.max_epochs": 2,
        "train.dataloader.global_batch_size": 8,
        "train.checkpoint.period.by_epoch": False,
    }

    def build(work_dir):
        return embedding(classed(24), options | {"train.work_dir": work_dir}, hidden_dropout_prob=0.1)

    whole, broken = build("whole"), build("broken")
    classes = {row.targets.text_hashes[0]: row.targets.category for row in whole.data.rows.examples}
    epochs = [{row.targets.text_hashes for row in whole.objective.epoch_rows(epoch)} for epoch in (0, 1)]
    assert epochs[0] != epochs[1]
    for pairs in epochs:
        assert all(one != other and classes[one] == classes[other] for one, other in pairs)
        assert {other for _, other in pairs} == set(classes)
    whole.train()
    broken.register_hook(KillBefore(5))
    with pytest.raises(Killed):
        broken.train()
    (resumed := build("broken")).train()
    assert logged(resumed, "loss") == logged(whole, "loss")
    torch.testing.assert_close(weights(resumed.model), weights(whole.model), rtol=0, atol=0)


@pytest.mark.slow
def test_memory_follows_max_tokens_and_not_the_batch(embedding, monkeypatch):
    monkeypatch.setattr("framework.ops.vectors.CPU_SCORES", 2**12)

    def peak(count):
        options = {"train.dataloader": {"global_batch_size": count, "max_tokens": 512}}
        trainer = embedding(triples(count, 0), ONE_STEP | options)
        trainer.engine.load().packed.eval()
        with PeakMemory() as memory:
            trainer.train()
        return memory.peak

    assert peak(256) < 1.3 * peak(16)


@pytest.mark.slow
def test_sizes_above_the_models_are_skipped_with_one_warning(embedding, capsys):
    trainer = embedding(triples(4), {"train.loss.mrl_dims": {"64": 1, "8": 1, "128": 1}}, eval_dataset=triples(4))
    assert first_step(trainer)[0] == first_step(embedding(triples(4), {"train.loss.mrl_dims": [8]}))[0]
    assert capsys.readouterr().err.count("skipping 128, 64") == 1
    names = ["loss", *(f"{size}{name}" for size in ("", "dim8/") for name in ("mean_pos", "mean_neg", "margin"))]
    assert list(trainer.metric_values) == names


def test_each_validation_set_gets_what_suits_it_whatever_the_batch_size(embedding):
    def results(size):
        options = {"evaluation": {"metrics": ["retrieval", "paired"], "dataloader": {"global_batch_size": size}}}
        return embedding(triples(4), options, eval_dataset={"sts": scored(9), "faq": classed(9)}).evaluate()

    found = results(2)
    assert {"sts/spearman_cosine", "faq/loss", "faq/recall@1"} <= found.keys()
    assert not {"sts/loss", "sts/recall@1", "faq/spearman_cosine"} & found.keys()
    assert found == pytest.approx(results(64), rel=1e-4)


FIVE = [row | {"score": 5 * row["score"]} for row in scored(8)]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (triples(4), {"train.loss.mrl_dims": [64]}, "vectors have 32 entries"),
        (triples(4), {"train.loss.mrl_dims": {"big": 1}}, "'big' is not a size"),
        (triples(4), {"train.loss.mrl_dims": {"8": 0}}, "no size has a weight"),
        (triples(4), {"train.loss.type": "cosent"}, "it has no score"),
        (triples(4), {"train.loss.type": "sigmoid"}, "is no EmbeddingLoss"),
        (triples(4), {"evaluation.metrics": "ppl"}, "'ppl' does not measure"),
        (triples(4), {"model.pooling": "max"}, "model.pooling"),
        (triples(4, 0), {"train.dataloader.global_batch_size": 1}, "has no negative"),
        (classed(4, 1), {}, "none has a negative"),
        (FIVE, {}, "infonce takes every pair for a match"),
        (FIVE, {"train.loss.type": "cosine_similarity"}, r"row 2: its score is 1.66667, outside -1 to 1"),
        (FIVE, {"train.loss": {"type": "contrastive", "score_range": [0, 4]}}, "row 4: its score is 5, outside 0 to 4"),
        (scored(8), {"train.loss.type": "online_contrastive"}, "takes 0 or 1 only"),
        (FIVE[::4], {"train.loss.type": "cosent"}, "unequal scores"),
    ],
)
def test_a_wrong_run_is_refused_before_weights_load(rows, options, message, embedding, encoder, request):
    encoder("bert")
    request.getfixturevalue("no_weights")
    with pytest.raises(UserError, match=message):
        embedding(rows, options).train()


def test_cls_pooling_of_a_decoder_is_refused(embedding):
    with pytest.raises(UserError, match="first token sees no other"):
        embedding(triples(4), {"model.pooling": "cls"}, "llama").train()


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("modules.json", lambda listed: [*listed, {"type": "my.Dense", "path": ""}], "its modules are"),
        ("modules.json", lambda listed: {"0": 1}, "damaged"),
        ("2_Dense/config.json", lambda given: given | {"activation_function": "os.abort"}, "not in torch.nn"),
        ("sentence_bert_config.json", lambda given: given | {"query_length": 8}, "it uses query_length"),
    ],
)
def test_a_folder_that_would_give_other_vectors_is_refused(file, change, message, embedding, encoder):
    sentences.peer(encoder(), layers=[modules.Dense(32, 8)]).save("folder", create_model_card=False)
    path = Path("folder", file)
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    with pytest.raises(UserError, match=message):
        embedding(triples(4), {"model.name_or_path": "folder"})
