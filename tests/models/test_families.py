"""Today's twelve families through the real trainer, against plain transformers and plain peft."""

import functools
import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig

from tests.support import families, oracle, tiny
from tests.support.runs import ONE_STEP, ROWS, assert_step_matches, read_log

IDS = torch.arange(5, 25)[None]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    @functools.cache
    def folder(family, seed=0):
        return families.save(tmp_path_factory.mktemp(family), family, seed)

    return folder


def plain_twin(trainer, base, family):
    """The trainer's model at the start, in plain transformers. A new adapter is made to compute something first."""
    plain = families.load(base, family)
    if trainer.cfg.model.get("lora") is None:
        return plain
    torch.manual_seed(0)
    for name, parameter in trainer.model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    trainer.model.save_pretrained("start")
    return PeftModel.from_pretrained(plain, "start", is_trainable=True).eval()


def settings(folder):
    """Loading adds a dtype to the config of each part, and an export the names that transformers 4.57 reads."""
    added = {"dtype", "rope_theta", "rope_scaling", "rope_local_base_freq", "partial_rotary_factor"}
    config = AutoConfig.from_pretrained(folder).to_dict() | {"_name_or_path": None}
    return json.loads(json.dumps(config), object_hook=lambda part: {key: part[key] for key in part.keys() - added})


@torch.no_grad()
def assert_exports_reload(trainer, base, family):
    output = Path(trainer.work_dir, "output")
    before, after = (load_file(Path(folder, "model.safetensors")) for folder in (base, output))
    assert {name: tensor.shape for name, tensor in after.items()} == {name: t.shape for name, t in before.items()}
    if family in families.MULTIMODAL:
        towers = [name for name in before if "language_model" not in name and "lm_head" not in name]
        assert towers
        assert all(torch.equal(after[name], before[name]) for name in towers)
    assert settings(output) == settings(base)

    reloaded = [families.load(output, family)]
    if trainer.cfg.model.get("lora") is not None:
        reloaded.append(PeftModel.from_pretrained(families.load(base, family), output / "adapter"))
    trained = trainer.model.eval()(input_ids=IDS).logits
    assert (trained - families.load(base, family)(input_ids=IDS).logits).norm() > 1e-2 * trained.norm()
    for model in reloaded:
        oracle.assert_tensors_match({"logits": model(input_ids=IDS).logits}, {"logits": trained})


@pytest.mark.slow_except("qwen3_5-sft-lora")
@pytest.mark.parametrize("lora", [None, {"r": 2, "alpha": 4}], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["sft", "dpo"])
@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_step_on_the_tree_and_its_export(family, kind, lora, published, make):
    # Both rows have the same system prompt, and the second has two turns.
    base, rows, tokenizer = published(family), ROWS[kind](6)[3::2], tiny.tokenizer()
    options = {**ONE_STEP, "model.name_or_path": base, "model.lora": lora, "train.optimizer.lr": 0.01}
    if kind == "dpo":  # With the model as its own reference, the first loss would be log 2 whatever was computed.
        options["ref_model.name_or_path"] = published(family, seed=1)
    trainer = make(kind, rows, options)
    plain = plain_twin(trainer, base, family)
    if kind == "sft":
        loss = oracle.sft_loss(plain, tokenizer, rows)
    else:
        loss = oracle.dpo_loss(plain, families.load(published(family, seed=1), family), tokenizer, rows)

    assert_step_matches(trainer, (loss.item(), oracle.gradients(loss, plain)))
    assert read_log(trainer.work_dir, "start")[0]["packing"] == "tree"
    if kind == "sft":  # An export does not depend on the objective.
        assert_exports_reload(trainer, base, family)
