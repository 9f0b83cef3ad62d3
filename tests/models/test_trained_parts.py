"""New tokens, peft's options, frozen parameters, parameter groups and Muon, against plain peft and torch."""

import copy
import json
from pathlib import Path

import peft
import pytest
import torch
import transformers

from framework import pipeline
from framework.core.errors import ConfigError, UserError
from tests.support import oracle, runs, tiny

TOKENS = ["<|begin|>", "<|stop|>"]
TEMPLATE = (
    "{% for m in messages %}<|begin|>{{ m.role }} {{ m.content }}<|stop|>{% endfor %}"
    "{% if add_generation_prompt %}<|begin|>assistant {% endif %}"
)
NEW = {"model.new_tokens": TOKENS, "preprocessor.chat_template": TEMPLATE, "train.optimizer.lr": 1e-2}


def plain_loss(model, trainer):
    sequences = [sequence for row in trainer.data.train.examples for sequence in row.sequences]
    total = 0
    for sequence in sequences:
        ids = torch.tensor(sequence.input_ids).long()
        losses = torch.nn.functional.cross_entropy(model(input_ids=ids[None]).logits[0, :-1], ids[1:], reduction="none")
        total = total + losses[torch.tensor(sequence.trained[1:])].sum()
    return total / sum(sequence.label_count for sequence in sequences)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.slow_except("tied-rows")
@pytest.mark.parametrize("is_tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize(
    "lora",
    [
        pytest.param({}, id="rows"),
        pytest.param(None, id="full"),
        pytest.param({"modules_to_save": "embed_tokens,lm_head"}, id="saved"),
        pytest.param({"modules_to_save": ["lm_head"]}, id="head"),
    ],
)
def test_new_tokens_are_trained_and_exported(make, saved, espalier, lora, is_tied):
    base = saved(tie_word_embeddings=is_tied)
    options = {**NEW, "model.name_or_path": base, "model.lora": lora, "train.max_iters": 3}
    trainer = make("sft", runs.chats(4), options)
    ids = trainer.tokenizer.convert_tokens_to_ids(TOKENS)
    first = len(transformers.AutoTokenizer.from_pretrained(base))
    assert ids == [first, first + 1]
    start = load(base).get_output_embeddings().weight[:first]
    assert torch.allclose(trainer.model.get_output_embeddings().weight[ids], start.mean(0), atol=1e-6)
    trainer.train()
    assert runs.read_log(trainer.work_dir, "start")[0]["head"] != "full"
    exported = load(trainer.folder.output)
    assert exported.config.tie_word_embeddings == is_tied
    assert ids[1] in exported.generation_config.eos_token_id
    for layer in (exported.get_input_embeddings(), exported.get_output_embeddings()):
        assert not torch.allclose(*layer.weight[ids], atol=1e-4)
    assert torch.equal(exported.get_output_embeddings().weight[:first], start) == (lora == {})
    expected = plain_loss(trainer.model.eval(), trainer).item()
    assert plain_loss(exported, trainer).item() == pytest.approx(expected, rel=1e-4)
    assert espalier("export", trainer.work_dir, "again")[0] == 0
    assert plain_loss(load("again"), trainer).item() == pytest.approx(expected, rel=1e-4)
    if lora is not None:
        adapter = peft.AutoPeftModelForCausalLM.from_pretrained(trainer.folder.output / "adapter")
        assert plain_loss(adapter, trainer).item() == pytest.approx(expected, rel=1e-4)
        further = make("sft", runs.chats(4), {"model.name_or_path": str(trainer.folder.output / "adapter")})
        assert further.train()["train_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow_except("dora")
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"model.lora": {"use_dora": True}}, id="dora"),
        pytest.param({"model.lora": {"use_rslora": True, "target_modules": "q_proj, v_proj"}}, id="rslora"),
        pytest.param(
            {"model.lora": {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"0.mlp.up_proj": 3}}}, id="ranks"
        ),
        pytest.param({"model.lora": {"modules_to_save": ["norm"], "target_modules": "all"}}, id="norms"),
        pytest.param({"model.lora": {"target_modules": ["all-linear", "lm_head"]}}, id="head"),
        pytest.param({**NEW, "model.lora": {}}, id="tokens"),
    ],
)
def test_an_adapters_gradient_is_plain_pefts(make, options):
    trainer = make("sft", runs.chats(4), options | runs.ONE_STEP)
    settings = trainer.model.active_peft_config
    for name in ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern"):
        assert getattr(settings, name) == options["model.lora"].get(name, getattr(peft.LoraConfig(), name))
    plain = copy.deepcopy(trainer.model)
    loss = plain_loss(plain, trainer)
    loss.backward()
    runs.assert_step_matches(
        trainer, (loss.item(), {n: p.grad for n, p in plain.named_parameters() if p.grad is not None})
    )


def test_frozen_parameters_stay_and_get_no_adapter(make, saved):
    options = {"model.freeze": [r"layers\.0\.", "embed"], "train.optimizer.weight_decay": 0.1}
    trainer = make("sft", runs.chats(4), options)
    trainer.train()
    before, after = runs.weights(load(saved())), runs.weights(load(trainer.folder.output))
    for name in before:
        assert torch.equal(before[name], after[name]) == ("layers.0." in name or "embed" in name), name
    assert trainer.engine.budget.footprint.size.trained_parameters == trainer.engine.loaded.trained_parameters
    adapted = make("sft", runs.chats(4), {**options, "model.lora": {}}).model
    assert {name.split(".")[4] for name, p in adapted.named_parameters() if p.requires_grad} == {"1"}


GROUPS = [{"pattern": "norm", "weight_decay": 0}, {"pattern": "mlp|norm", "lr": 3e-3}]


def reference_optimizers(model, kind):
    def groups(names):
        def of(name):
            return {"weight_decay": 0} if "norm" in name else {"lr": 3e-3} if "mlp" in name else {}

        return [{"params": [model.get_parameter(name)], **of(name)} for name in names]

    names = [name for name, _ in model.named_parameters()]
    if kind == "AdamW":
        return [torch.optim.AdamW(groups(names), lr=1e-2, weight_decay=0.3, eps=1e-4)]
    hidden = [name for name in names if name.endswith("proj.weight")]
    others = groups([name for name in names if name not in hidden])
    return [
        torch.optim.Muon(groups(hidden), lr=1e-2, weight_decay=0.3, eps=1e-4),
        torch.optim.AdamW(others, lr=1e-2, weight_decay=0.3, betas=(0.9, 0.95)),
    ]


@pytest.mark.slow_except("AdamW")
@pytest.mark.parametrize("kind", ["AdamW", "Muon"])
def test_groups_and_muon_step_as_torchs_optimizers_and_resume(make, saved, kind):
    options = {
        "train.optimizer": {"type": kind, "lr": 1e-2, "weight_decay": 0.3, "eps": 1e-4, "options": {"groups": GROUPS}},
        **{"train.lr_scheduler": "constant", "train.max_iters": 3},
    }
    trainer, plain = make("sft", runs.chats(4), options), load(saved())
    optimizers = reference_optimizers(plain, kind)

    def step_alike(*_):
        for name, parameter in trainer.model.named_parameters():
            plain.get_parameter(name).grad = parameter.grad.clone()
        for optimizer in optimizers:
            optimizer.step()

    class Watch(runs.Hook):
        def before_run(self, trainer):
            trainer.optimizer.register_step_pre_hook(step_alike)

    trainer.register_hook(Watch())
    assert trainer.train()["train_lr"] == 1e-2
    oracle.assert_tensors_match(runs.weights(trainer.model), runs.weights(plain))
    with pytest.raises(runs.Killed):
        make("sft", runs.chats(4), options, work_dir="cut", callbacks=runs.KillBefore(3)).train()
    resumed = make("sft", runs.chats(4), options, work_dir="cut")
    resumed.train()
    assert all(map(torch.equal, resumed.model.parameters(), trainer.model.parameters()))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"model.freeze": ["visual"]}, "model.freeze: 'visual' matches no parameter"),
        ({"model.freeze": "*.mlp"}, "is not a regular expression"),
        ({"model.freeze": "."}, "nothing would be trained"),
        ({"model.lora": {"modules_to_save": ["lm_hed"]}}, "no module 'lm_hed'. Did you mean 'lm_head'"),
        ({"model.lora": {"rank_pattern": {"q_prj": 2}}}, "rank_pattern: 'q_prj' matches the end of no"),
        ({"model.lora": {"target_modules": "q_proj,v_prj"}}, "no layer 'v_prj'"),
        ({**NEW, "model.lora": {"target_modules": ["lm_head"]}}, "cannot have an adapter too"),
        ({"train.optimizer.options.groups": [{"pattern": "x", "rate": 1}]}, r"groups\[0\].rate: unknown key"),
        ({"train.optimizer.options.groups": [{"pattern": "lora_B", "lr": 1}]}, "'lora_B' matches no trained"),
        ({"preprocessor.chat_template": "chatlm"}, "Give chatml"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(make, options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        make("sft", runs.chats(2), options).train()


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [{"model.lora.use_rslora": True}, {"model.lora.rank_pattern.q_proj": 2}, {"model.freeze": "mlp"}]
)
def test_a_run_resumes_only_with_the_same_parts(make, change):
    make("sft", runs.chats(2), {"model.lora": {}}, work_dir="run").train()
    with pytest.raises(UserError, match="another recipe"):
        make("sft", runs.chats(2), {"model.lora": {}, **change}, work_dir="run").train()


def test_a_template_comes_from_another_model(make):
    tiny.save(Path("other"), tokens=tiny.tokenizer(TEMPLATE))
    assert make("sft", runs.chats(2), {"preprocessor.chat_template": "other"}).tokenizer.chat_template == TEMPLATE


WEATHER = {
    "type": "function",
    "function": {"name": "sky", "description": "Tells.", "parameters": {"type": "object", "properties": {}}},
}
CALL = {"type": "function", "function": {"name": "sky", "arguments": {"at": "north"}}}


@pytest.mark.slow
def test_chatml_teaches_calls_that_a_chat_gives_back(make, saved, espalier, monkeypatch):
    import io

    messages = [runs.user("the plan"), {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "rest"}]
    rows = [{"messages": [*messages, runs.assistant("very")], "tools": [WEATHER]}]
    options = {"preprocessor.chat_template": "chatml", "train.max_iters": 150, "train.optimizer.lr": 1e-2}
    options |= {"model.name_or_path": saved(max_position_embeddings=1024), "train.checkpoint.period.interval": 150}
    trainer = make("sft", rows, options)
    trainer.train()
    chat = pipeline("chat", trainer.folder.output)
    with_tools, without = chat([{"messages": messages[:1], "tools": [WEATHER]}, messages[:1]], max_new_tokens=90)
    assert [call["function"] for call in with_tools["message"]["tool_calls"]] == [CALL["function"]]
    assert with_tools["message"]["content"] == ""
    assert "tool_calls" not in without["message"]
    Path("tools.json").write_text(json.dumps([WEATHER]))
    monkeypatch.setattr("sys.stdin", io.StringIO("the plan\nrest\n"))
    status, out, _ = espalier("infer", trainer.work_dir, "--tools", "tools.json")
    assert (status, out.splitlines()) == (0, [json.dumps(CALL["function"]), "very"])


def test_new_tokens_need_embeddings_that_are_not_frozen(make, no_weights):
    with pytest.raises(ConfigError, match=r"model.new_tokens would not be learnt"):
        make("sft", runs.chats(2), {"model.new_tokens": ["<|x|>"], "model.freeze": "embed_tokens"}).train()
