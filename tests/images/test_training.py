"""Every objective gives plain transformers' loss and gradients on rows with images."""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from peft import PeftModel

import framework
from framework.core import ConfigError, TrainingError, UserError
from framework.models.forward import image_check
from framework.models.saving import published
from framework.models.vision import encoding
from framework.rl.rewards import REWARDS
from tests.support import families, online, oracle, seeing
from tests.support.runs import (
    ONE_STEP,
    KillBefore,
    Killed,
    assert_step_matches,
    assistant,
    first_step,
    logged,
    user,
    weights,
    write_jsonl,
)

NO_EXPORT = {"train.export.enabled": False, "train.checkpoint": False}
STEP = ONE_STEP | NO_EXPORT
LONG_STEPS = {"train.optimizer.lr": 1e-2, "train.max_iters": 2, "train.export.dtype": "fp32"}
LANGUAGE = "model.language_model", "model.text_model", "lm_head"


def expected_step(loss, plain, prefixes=("",)):
    gradients = oracle.gradients(loss, plain)
    return loss.item(), {name: gradient for name, gradient in gradients.items() if name.startswith(prefixes)}


@pytest.fixture
def encoded(monkeypatch):
    """The digests of the images that towers encode outside the start-up checks, in order."""
    digests = []
    encode = encoding.Vision._encode

    def counted(self, model, images, runtime):
        digests.extend(image.picture.digest for image in images if image not in self.processor.probe_images)
        return encode(self, model, images, runtime)

    monkeypatch.setattr(encoding.Vision, "_encode", counted)
    return digests


@pytest.mark.slow_except("idefics3-*", "gemma3-4096")
@pytest.mark.parametrize("max_tokens", [1, 4096])
@pytest.mark.parametrize("family", seeing.FAMILIES)
def test_a_step_with_trained_towers_is_plain_transformers(family, max_tokens, make, seer):
    plain = seeing.load(seer(family))
    loss = seeing.sft_loss(plain, seeing.processor(family), seeing.chats())
    options = {"model.train_towers": "all", "train.dataloader.max_tokens": max_tokens}
    trainer = make("sft", seeing.chats(), STEP | options, family)
    assert_step_matches(trainer, expected_step(loss, plain))
    assert trainer.engine.loaded.packed.packing == "tree"


@pytest.mark.slow_except("qwen3_vl")
@pytest.mark.parametrize("family", seeing.FAMILIES)
def test_dpo_with_frozen_towers_is_plain_transformers_and_encodes_each_image_once(family, make, seer, encoded):
    plain, reference = seeing.load(seer(family)), seeing.load(seer(family, seed=1))
    stock = seeing.processor(family)
    with torch.no_grad():
        before = seeing.pair_logps(reference, stock, seeing.pairs())
    chosen, rejected = (seeing.pair_logps(plain, stock, seeing.pairs()) - before).unbind(1)
    expected = expected_step(-F.logsigmoid(0.1 * (chosen - rejected)).mean(), plain, LANGUAGE)
    options = {"ref_model.name_or_path": seer(family, seed=1), "train.dataloader.max_tokens": 150}
    assert_step_matches(make("dpo", seeing.pairs(), STEP | options, family), expected)
    assert len(encoded) == 6  # Each of the two models has towers of its own.
    assert len(set(encoded)) == 3


@pytest.mark.slow_except("idefics3")
@pytest.mark.parametrize(
    ("family", "projector"),
    [("idefics3", "model.connector"), ("qwen3_vl", "merger")],
    ids=lambda one: one.partition(".")[0],
)
def test_the_projector_alone_is_trained(family, projector, make, seer):
    plain = seeing.load(seer(family))
    loss, gradients = expected_step(seeing.sft_loss(plain, seeing.processor(family), seeing.chats()), plain)
    wanted = {name: one for name, one in gradients.items() if name.startswith(LANGUAGE) or projector in name}
    assert_step_matches(make("sft", seeing.chats(), STEP | {"model.train_towers": "projector"}, family), (loss, wanted))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_a_family_that_fails_on_the_tree_is_padded(family, make, seer, monkeypatch, capsys):
    monkeypatch.setattr(image_check, "_SPAN_CHOICES", [("full",)])
    plain = seeing.load(seer(family))
    loss = seeing.sft_loss(plain, seeing.processor(family), seeing.chats())
    trainer = make("sft", seeing.chats(), STEP, family)
    assert_step_matches(trainer, expected_step(loss, plain, LANGUAGE))
    assert trainer.engine.loaded.packed.packing == "padded"
    assert "Falling back to padded batches" in " ".join("".join(capsys.readouterr()).split())


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"train.activation_checkpointing": True}, {"train.compile": True}], ids=str)
def test_an_images_tokens_see_one_another_in_wrapped_layers(options, make, seer, monkeypatch):
    monkeypatch.setattr("framework.models.forward.compile.BACKEND", "aot_eager")
    plain = seeing.load(seer("gemma3"))
    loss = seeing.sft_loss(plain, seeing.processor("gemma3"), seeing.chats())
    assert_step_matches(make("sft", seeing.chats(), STEP | options, "gemma3"), expected_step(loss, plain, LANGUAGE))


def test_rows_that_differ_only_in_their_images_share_no_reference_score(make, seer):
    rows = seeing.pairs()[:2]
    expected = seeing.pair_logps(seeing.load(seer()), seeing.processor("idefics3"), rows).detach()
    assert (expected[0] - expected[1]).abs().min() > 1e-3
    for row, wanted in zip(rows, expected, strict=True):  # The second run finds the first one's cache.
        trainer = make("dpo", [row], STEP)
        trainer.train()
        scores = trainer.objective.reference.logprobs(framework.data.Batch(list(trainer.data.train.examples)))
        assert scores.sum().item() == pytest.approx(wanted.sum().item(), rel=1e-5)


def test_other_options_of_the_processor_share_neither_features_nor_reference_scores(make, seer):
    for options in ({}, {"image_mean": [0.0, 0.1, 0.9]}):
        trainer = make("dpo", seeing.pairs(), STEP | {"preprocessor.image": options})
        trainer.train()
        expected = seeing.pair_logps(seeing.load(seer()), seeing.processor("idefics3", **options), seeing.pairs())
        assert logged(trainer, "logps/chosen") == pytest.approx([expected[:, 0].mean().item()], rel=1e-5)
        assert logged(trainer, "rewards/chosen") == pytest.approx([0], abs=1e-5)


def test_kto_scores_a_borrowed_answer_after_the_rows_own_images(make, seer):
    rows = seeing.judged()[:2]
    stock = seeing.processor("idefics3")
    plain, reference = seeing.load(seer()), seeing.load(seer(seed=1))

    def log_ratio(model, other, row, answer):
        arguments = stock, row["prompt"] + answer["completion"], row["images"]
        return (
            seeing.last_turn_logps(model, *arguments).sum() - seeing.last_turn_logps(other, *arguments).sum().detach()
        )

    # The estimate is clamped at 0, so the model for which it is positive is trained.
    for seed, (model, other) in enumerate([(plain, reference), (reference, plain)]):
        kl = sum(log_ratio(model, other, row, answer) for row, answer in zip(rows, rows[::-1], strict=True)).item() / 2
        if kl > 0:
            good, bad = (log_ratio(model, other, row, row) for row in rows)
            loss = (2 - torch.sigmoid(0.1 * (good - kl)) - torch.sigmoid(0.1 * (kl - bad))) / 2
            models = {"model.name_or_path": seer(seed=seed), "ref_model.name_or_path": seer(seed=1 - seed)}
            assert_step_matches(make("kto", rows, STEP | models), expected_step(loss, model, LANGUAGE))
            return
    pytest.fail("neither model has a positive estimate")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_reward_model_scores_as_its_export_does_in_plain_transformers(family, make):
    trainer = make("reward", seeing.pairs(), LONG_STEPS | {"model.train_towers": "all"}, family)
    trainer.train()
    folder = Path(trainer.work_dir, "output")
    plain = seeing.load(folder, transformers.AutoModelForSequenceClassification)
    chats = [{"messages": row["prompt"] + row["chosen"], "images": row["images"]} for row in seeing.pairs()]
    stock = seeing.processor(family)
    expected = [plain(**seeing.inputs(stock, row["messages"], row["images"])).logits.item() for row in chats]
    assert abs(expected[0] - expected[1]) > 1e-3
    assert [one["score"] for one in framework.pipeline(model=folder)(chats)] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_distillation_matches_the_divergence_of_plain_models(make, seer):
    rows = seeing.chats()[:5]
    student, teacher = seeing.load(seer()), seeing.load(seer(seed=1))
    stock = seeing.processor("idefics3")
    divergences = []
    for row in rows:
        start = seeing.inputs(stock, row["messages"][:-1], row["images"], True)["input_ids"].shape[1]
        given = seeing.inputs(stock, row["messages"], row["images"])
        own, target = (model(**given).logits[0, start - 1 : -1].log_softmax(-1) for model in (student, teacher))
        divergences.append(F.kl_div(own, target.detach(), reduction="none", log_target=True).sum(-1))
    options = {"teacher": seer(seed=1), "train.loss.beta": 0.0}
    assert_step_matches(
        make("distill", rows, STEP | options), expected_step(torch.cat(divergences).mean(), student, LANGUAGE)
    )


@pytest.mark.slow_except("qwen3_vl")
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_grpo_trains_what_it_sampled_and_encodes_each_image_once(family, make, seer, encoded):
    seen = []

    @REWARDS.register_module(module_name="looks")
    def looks(completions, images, **others):
        seen.extend([image.tobytes() for image in own] for own in images)
        return [float(index % 2) for index in range(len(completions))]

    rows = seeing.prompts()
    options = {"train.rewards": "looks", "train.rollout": online.ROLLOUT, "train.loss": {"type": "dapo"}}
    trainer = make("grpo", rows, STEP | options | {"preprocessor.image_cache_gb": 0}, family)
    _, gradients = first_step(trainer)
    assert len(encoded) == 3
    plain, stock = seeing.load(seer(family)), seeing.processor(family)
    lines = online.rollouts(trainer.work_dir)
    terms = []
    for line, images in zip(lines, seen, strict=True):
        row = rows[line["row"] - 1]
        assert images == [image.tobytes() for image in row["images"]]
        given = dict(seeing.inputs(stock, row["prompt"], row["images"], True))
        drawn = torch.tensor([line["completion_ids"]])
        start = given["input_ids"].shape[1]
        for name in given.keys() & {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}:
            added = drawn if name == "input_ids" else torch.full_like(drawn, int(name == "attention_mask"))
            given[name] = torch.cat([given[name], added], 1)
        logps = -F.cross_entropy(plain(**given).logits[0, start - 1 : -1], drawn[0], reduction="none")
        terms.append(-line["advantage"] * logps)
    oracle.assert_tensors_match(gradients, expected_step(torch.cat(terms).mean(), plain, LANGUAGE)[1])


def test_the_placeholder_is_never_sampled(make, seer):
    model = seeing.load(seer())
    model.lm_head = torch.nn.Linear(32, model.lm_head.out_features)
    model.lm_head.bias.data[families.IMAGE] = 20
    options = {"train.rewards": online.REWARD, "train.rollout": online.ROLLOUT}
    trainer = make("grpo", seeing.prompts(), STEP | options, model=model)
    trainer.train()
    assert families.IMAGE not in {
        token for line in online.rollouts(trainer.work_dir) for token in line["completion_ids"]
    }


def test_a_later_run_finds_the_features_on_disk_and_gives_the_same_bits(make, encoded):
    first, second = (make("sft", seeing.chats(), NO_EXPORT | {"train.max_epochs": 2}) for _ in range(2))
    first.train()
    second.train()
    assert len(encoded) == 3
    torch.testing.assert_close(weights(first.model), weights(second.model), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("idefics3", {"model.lora": {}}),
        ("qwen3_vl", {"model.train_towers": "all"}),
        ("qwen3_5", {"model.train_towers": "projector", "model.lora": {"target_modules": ["q_proj"]}}),
        ("gemma3", {"model.train_towers": "all", "model.lora": {"target_modules": r".*\.v_proj"}}),
        ("gemma4", {"model.train_towers": "all", "model.lora": {}}),
        ("mistral3", {"model.train_towers": "all", "model.lora": {}, "model.quantization": "nf4"}),
        ("idefics3", {"model.train_towers": "all", "train.precision": "bf16", "model.lora": {}}),
    ],
    ids=str,
)
def test_the_export_gives_the_trained_models_loss_in_plain_transformers(family, options, make, seer, espalier):
    trainer = make("sft", seeing.chats(), LONG_STEPS | options, family, eval_dataset=seeing.chats())
    trainer.train()
    folder = Path(trainer.work_dir, "output")
    exported, base = seeing.load(folder), seeing.load(seer(family))
    models = [exported]
    if "model.lora" in options and "model.quantization" not in options:
        models.append(PeftModel.from_pretrained(copy.deepcopy(base), folder / "adapter"))
    tolerance = 2e-2 if options.keys() & {"train.precision", "model.quantization"} else 1e-4
    for model in models:
        loss = seeing.sft_loss(model, seeing.processor(family), seeing.chats()).item()
        assert loss == pytest.approx(logged(trainer, "loss", "eval")[-1], rel=tolerance)
    changed = [name for name, tensor in weights(base).items() if not tensor.equal(exported.get_parameter(name))]
    in_towers = [name for name in changed if not name.startswith(LANGUAGE)]
    in_layers = any(".layers." in name or ".blocks." in name for name in in_towers)
    trained = options.get("model.train_towers", "none")
    assert (bool(in_towers), in_layers) == (trained != "none", trained == "all")
    assert not any("audio" in name for name in changed)
    for source in [trainer.work_dir, *([folder / "adapter"] if "model.lora" in options else [])]:
        again = f"from-{Path(source).name}"
        assert espalier("export", source, again, "--dtype", "fp32")[0] == 0
        torch.testing.assert_close(weights(seeing.load(again)), weights(exported))


@pytest.mark.slow
@pytest.mark.parametrize(("wanted", "taken"), [("auto", "quantized"), ("original", "original")])
def test_qlora_merges_into_either_weights(wanted, taken, make, seer, espalier):
    options = {"model.lora": {}, "model.quantization": "nf4", "train.export.merge_into": wanted}
    (trainer := make("sft", seeing.chats(), LONG_STEPS | options, "gemma3")).train()
    assert espalier("export", trainer.work_dir, "again", "--dtype", "fp32")[0] == 0
    adapter = Path(trainer.work_dir, "output", "adapter")
    on_original = weights(PeftModel.from_pretrained(seeing.load(seer("gemma3")), adapter).merge_and_unload())
    for folder in (adapter.parent, "again"):
        exported = weights(seeing.load(folder))
        assert all(exported[name].allclose(on_original[name], atol=1e-6) for name in exported) == (taken == "original")


@pytest.mark.slow
def test_a_reference_gets_the_options_that_the_model_has_from_earlier_runs(make, seer):
    model = seer()
    for options in ({"preprocessor.image.image_mean": [0.0, 0.1, 0.9]}, {}):
        unchanged = {"model.name_or_path": model, "train.optimizer.lr": 1e-12, "train.max_iters": 1}
        (trainer := make("sft", seeing.chats(), unchanged | options)).train()
        model = str(Path(trainer.work_dir, "output"))
    (
        trainer := make("dpo", seeing.pairs(), STEP | {"model.name_or_path": model, "ref_model.name_or_path": seer()})
    ).train()
    assert logged(trainer, "rewards/chosen") == pytest.approx([0], abs=1e-5)


@pytest.mark.slow
def test_a_reward_that_requires_images_gets_them_from_any_row(make):
    seen = {}

    @REWARDS.register_module(module_name="requires")
    def reward(prompts, completions, images, image):
        seen[str(prompts[0])] = len(images[0]), image[0]
        return [0.0, 1.0] * (len(completions) // 2)

    picture = seeing.picture(0)
    rows = [{"prompt": "a", "image": picture}, {"prompt": "b", "images": [picture] * 2}, {"prompt": "c"}]
    rollout = {"num_generations": 2, "max_new_tokens": 2}
    options = {"train.rewards": "requires", "train.rollout": rollout, "train.dataloader.global_batch_size": 1}
    make("grpo", rows, options | {"train.export": False}).train()
    assert sorted((count, first is not None) for count, first in seen.values()) == [(0, False), (1, True), (2, True)]


@pytest.mark.slow
def test_the_processors_options_reach_every_export(make, espalier):
    options = {"do_image_splitting": False, "size": {"longest_edge": 8}, "max_image_size": {"longest_edge": 8}}
    trainer = make(
        "sft", seeing.chats(), LONG_STEPS | {"model.lora": {}, "preprocessor.image": options | {"image_seq_len": 1}}
    )
    trainer.train()
    adapter = Path(trainer.work_dir, "output", "adapter")
    assert espalier("export", adapter, "merged")[0] == espalier("export", trainer.work_dir, "again")[0] == 0
    continued = make("sft", seeing.chats(), ONE_STEP | {"model.name_or_path": str(adapter)})
    continued.train()
    row = seeing.chats()[0]
    for folder in (adapter.parent, adapter, "merged", "again", Path(continued.work_dir, "output")):
        stock = transformers.AutoProcessor.from_pretrained(folder)
        ids = seeing.inputs(stock, row["messages"], row["images"])["input_ids"][0]
        assert ids.tolist() == trainer.data.train.examples[0].sequences[0].input_ids.tolist()
        assert ids.tolist().count(families.IMAGE) == 1


def test_an_export_that_sees_otherwise_is_refused(make, monkeypatch):
    def with_other_means(model, tokenizer, folders):
        published.save_processor(model, tokenizer, folders)
        path = folders[0] / "preprocessor_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"image_mean": [0.9, 0, 0.1]}))

    monkeypatch.setattr("framework.models.saving.weights.save_processor", with_other_means)
    with pytest.raises(TrainingError, match="on an image, its outputs differ"):
        make("sft", seeing.chats(), ONE_STEP).train()


@pytest.mark.slow
@pytest.mark.parametrize("towers", ["none", "all"])
def test_a_run_resumes_to_the_same_bits_and_only_on_the_same_images(towers, make):
    rows = write_jsonl("rows.jsonl", seeing.in_files(seeing.chats(), "."))
    options = {
        "model.train_towers": towers,
        "train.dataloader.global_batch_size": 2,
        "train.checkpoint.period": {"interval": 1, "by_epoch": False},
    }
    whole = make("sft", rows, options)
    whole.train()
    with pytest.raises(Killed):
        make("sft", rows, options, work_dir="resumed", callbacks=KillBefore(3)).train()
    seeing.picture(9).save("pictures/0-0.png")
    with pytest.raises(UserError, match=r"dataset\.train: its content differs"):
        make("sft", rows, options, work_dir="resumed").train()
    seeing.picture(0).save("pictures/0-0.png")
    resumed = make("sft", rows, options, work_dir="resumed")
    resumed.train()
    torch.testing.assert_close(weights(resumed.model), weights(whole.model), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("sft", {"parallel.type": "Megatron"}, "Megatron cannot train rows with images"),
        ("sft", {"preprocessor.image.max_pixel": 9}, r"preprocessor\.image\.max_pixel: Idefics3Processor has no such"),
        ("sft", {"preprocessor.image.image_seq_len": 9}, "27 placeholders where the towers give 12"),
        (
            "grpo",
            {"train.rewards": online.REWARD, "train.rollout.engine": {"type": "vllm", "url": "http://127.0.0.1:9"}},
            "vLLM is not",
        ),
    ],
    ids=["Megatron", "option", "count", "vLLM"],
)
def test_settings_that_cannot_show_images_are_refused(kind, options, message, make):
    with pytest.raises(ConfigError, match=message):
        make(kind, seeing.ROWS[kind](), STEP | options).train()


@pytest.mark.parametrize(
    "option", [{"model.train_towers": "all"}, {"preprocessor.image.do_image_splitting": False}], ids=str
)
def test_settings_for_images_are_refused_without_any(option, make):
    with pytest.raises(ConfigError, match="has an image"):
        make("sft", [{"messages": [user("a"), assistant("b")]}], option)


def test_a_reference_that_cannot_see_is_refused(make, saved):
    folder = saved(vocab_size=300)
    seeing.processor("idefics3").tokenizer.save_pretrained("blind")
    transformers.AutoModelForCausalLM.from_pretrained(folder).save_pretrained("blind")
    with pytest.raises(ConfigError, match=r"ref_model\.name_or_path: the rows have images"):
        make("dpo", seeing.pairs(), STEP | {"ref_model.name_or_path": "blind"}).train()
