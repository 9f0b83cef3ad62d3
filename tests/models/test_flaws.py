"""Defaults and refusals that keep a run from ending with a model that is of no use."""

import json
import math
import re
import shlex

import pytest
import torch
from transformers import AutoTokenizer

from framework.core import ConfigError
from framework.core.runtime.device import pick_runtime
from framework.data import Batch
from framework.engine.output_probe import probe_row
from framework.models import CausalLMSource, ClassifierSource, RerankerSource, fingerprint, pack_language_model
from framework.models.forward.classifier import build_classifier
from tests.support import sentences, tiny
from tests.support.runs import ONE_STEP, chats, first_step, pairs

END = 4
LORA = {"model.lora": {"r": 2}}


@pytest.mark.parametrize(("options", "rate"), [({}, 1e-4), (LORA, 2e-4)])
def test_a_new_reward_head_starts_at_zero(options, rate, make):
    trainer = make("reward", pairs(2), ONE_STEP | options | {"train.export": False})
    loss, gradients = first_step(trainer)
    assert loss == pytest.approx(math.log(2))
    assert ["score" in name for name, gradient in gradients.items() if gradient.any()] == [True]
    assert trainer.cfg.train.optimizer.lr == rate


def test_an_adapters_base_does_not_depend_on_how_its_head_began(saved):
    sources = (ClassifierSource(saved(), lora={"r": 2}, new_head=start) for start in ("zero", "random"))
    zero, random = (fingerprint(source.load_model()) for source in sources)
    assert zero.base == random.base
    assert zero.weights != random.weights


def test_only_the_last_layer_of_a_head_is_zero(encoder):
    head = RerankerSource(encoder("roberta"), new_head="zero").load_model().classifier
    assert (head.dense.weight.any(), head.out_proj.weight.any()) == (True, False)


def test_a_frozen_zero_head_is_refused(saved):
    with pytest.raises(ConfigError, match="it matches the new head"):
        ClassifierSource(saved(), freeze="score").load_model()


def test_a_zero_head_does_not_hide_a_classifier_that_scores_otherwise(saved, capsys):
    model = ClassifierSource(saved()).load_model()
    model.register_forward_hook(lambda module, arguments, output: type(output)(logits=2 * output.logits))
    build_classifier(model, pick_runtime("cpu", "fp32"), 64, is_decoder=True)
    assert "head is of an unknown kind" in capsys.readouterr().err
    assert not model.score.weight.any()


def test_a_zero_head_does_not_hide_the_layers_from_a_check(saved):
    model = ClassifierSource(saved()).load_model()
    packed = build_classifier(model, pick_runtime("cpu", "fp32"), 64, is_decoder=True)
    with packed.using_head(packed.head.for_checks()):
        packed(Batch([probe_row(range(5, 12), packed.head)])).sum().backward()
    assert all(weight.grad.any() for weight in model.parameters())


def with_end_row(row):
    model = tiny.model()
    weight = model.lm_head.weight.detach()
    weight[END] = {"zero": 0, "twin": weight[3] + 1e-3, "mean": weight.mean(0), "trained": weight[END]}[row]
    for part in (model, tiny.tokenizer()):
        part.save_pretrained("base")
    return {"model.name_or_path": "base"}


@pytest.mark.parametrize(
    ("row", "options", "advice"),
    [
        ("twin", LORA, "Set model.new_tokens"),
        ("mean", LORA | {"model.new_tokens": "<|im_start|>"}, r'new_tokens=.\["<\|im_start\|>", "<\|im_end\|>"\]'),
        ("zero", {"model.freeze": "lm_head"}, "Narrow model.freeze"),
    ],
)
def test_an_end_token_that_cannot_be_learnt_is_refused(row, options, advice, make):
    with pytest.raises(ConfigError, match=rf"the end token <\|im_end\|> was never trained.*{advice}"):
        make("sft", chats(2), with_end_row(row) | options).engine.load()


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ("trained", LORA),
        ("zero", {}),
        ("zero", {"model.lora.target_modules": ["lm_head"]}),
        ("zero", LORA | {"model.despite": "untrained-end-token"}),
    ],
)
def test_an_end_token_that_needs_no_more_passes(row, options, make):
    assert make("sft", chats(2), with_end_row(row) | options).engine.load()


def test_following_the_advice_trains_the_end_token(make):
    options = with_end_row("zero") | LORA | ONE_STEP | {"train.export": False}
    with pytest.raises(ConfigError) as error:
        make("sft", chats(2), options).train()
    (advised,) = shlex.split(re.search(r"new_tokens=(.*), which", str(error.value))[1])
    (trainer := make("sft", chats(2), options | {"model.new_tokens": json.loads(advised)})).train()
    assert trainer.model.get_output_embeddings().weight[END].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "is_shifted"),
    [
        ("gpt2", {}, True),
        ("ctrl", {"dff": 16}, True),
        ("gpt_bigcode", {}, True),
        ("qwen3", {}, False),
        ("opt", {}, False),
    ],
)
def test_a_reranker_that_cross_encoder_would_score_otherwise_is_refused(family, settings, is_shifted, make):
    tokens = AutoTokenizer.from_pretrained(sentences.save_for_pairs("words", "qwen3"))
    options = {"model.name_or_path": tiny.save("start", family, tokens=tokens, **settings)}
    rows = [{"query": "the", "positive": "an", "negatives": ["is"]}]
    if is_shifted:
        with pytest.raises(ConfigError, match="CrossEncoder pads a batch on the left"):
            make("reranker", rows, options).engine.load()
        options["model.despite"] = "left-padding"
    assert make("reranker", rows, options).engine.load()


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (CausalLMSource, "model.layers.1.mlp.up_proj.weight", math.nan),
        (CausalLMSource, "model.norm.weight", math.inf),
        (ClassifierSource, "model.layers.0.self_attn.v_proj.weight", math.nan),
    ],
)
def test_a_weight_that_is_not_finite_is_named(kind, name, value, saved):
    source = kind(saved())
    model = source.complete(source.load_model())
    model.get_parameter(name).data = model.get_parameter(name).data.index_fill(0, torch.tensor(0), value)
    pack = pack_language_model if kind is CausalLMSource else source.packed
    with pytest.raises(ConfigError, match=f"the weight {name} is not finite"):
        pack(model, pick_runtime("cpu", "fp32"), 64)


@pytest.mark.slow
def test_a_continued_export_keeps_its_template_options(make):
    key = "preprocessor.chat_template_kwargs"
    template = {"preprocessor.chat_template": "{{ note }}{{ mood }}" + tiny.CHATML}
    (first := make("sft", chats(2), ONE_STEP | LORA | template | {key: {"note": "north"}})).train()
    adapter = {"model.name_or_path": str(first.folder.output / "adapter")}
    for options, start in [
        (adapter, "north<"),
        ({"model.name_or_path": str(first.folder.output)}, "north<"),
        (adapter | {key: {"mood": "plan"}}, "northplan<"),
        (adapter | {key: {}}, "<"),
    ]:
        trainer = make("sft", chats(2), options)
        assert trainer.tokenizer.decode(trainer.data.train.examples[0].sequences[0].input_ids).startswith(start)
