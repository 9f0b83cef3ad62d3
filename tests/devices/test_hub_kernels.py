"""No model may ask the Hub for a kernel. The files of the cards check that for our own loaders and pipelines."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from transformers.models.rwkv import modeling_rwkv

import framework
from framework.models.loading.causal_source import CausalLMSource
from framework.trainers import SftTrainer
from tests.devices import cases, jobs
from tests.support import tiny

pytestmark = pytest.mark.slow
CARD = "h100"
SHORT = {"train.max_iters": 1, "train.export.enabled": False}


def load_as_users_do(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


class OwnModelTrainer(SftTrainer):
    def build_model(self):
        return load_as_users_do(self.cfg.model.name_or_path)


def connections_of_training(way, arguments):
    folder = arguments["cfg_file"]["model"]["name_or_path"]
    arguments["cfg_options"] |= SHORT | {"train.work_dir": "run"}
    trainer_class = SftTrainer
    if way == "object":
        arguments["model"] = load_as_users_do(folder)
    elif way == "peft object":
        arguments["model"] = get_peft_model(load_as_users_do(folder), LoraConfig(target_modules=["q_proj"]))
    elif way == "build_model":
        trainer_class = OwnModelTrainer
    elif way == "registered source":

        @framework.MODELS.register_module(module_name="own")
        class OwnSource(CausalLMSource):
            def load_model(self):
                return load_as_users_do(folder)

        arguments["cfg_options"]["model.type"] = "own"
    with jobs.observing() as observed:
        trainer = trainer_class(**arguments)
        trainer.train()
    assert trainer.runtime.device.type == "cuda"
    return observed.connections


@pytest.mark.parametrize("way", ["object", "peft object", "build_model", "registered source"])
def test_a_model_that_the_user_has_loaded_trains_without_the_hub(way, worker, models):
    arguments = cases.trainer_arguments(cases.DEFAULTS["sft"], models)
    assert worker.call(connections_of_training, way, arguments) == []


@pytest.mark.parametrize(
    "named", [{"attn_implementation": "kernels-community/flash-attn"}, {"experts_implementation": "sonicmoe"}], ids=str
)
def test_a_kernel_that_config_json_names_is_not_fetched(named, worker, models):
    config = Path(shutil.copytree(models("mixtral"), "model"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | named))
    arguments = cases.trainer_arguments(cases.DEFAULTS["sft"], lambda name: "model")
    assert worker.call(connections_of_training, "config", arguments) == []


def connections_of_loading(load, folder):
    # RWKV asks for its kernel only on a machine that has ninja.
    with mock.patch.object(modeling_rwkv, "is_ninja_available", return_value=True), jobs.observing() as observed:
        load(folder)
    return observed.connections


def load_as_we_do(folder):
    source = CausalLMSource(folder)
    source.check()
    return source.meta_model, source.load_model()


def test_rwkv_does_not_fetch_its_kernel_as_it_is_built(worker):
    folder = tiny.save("rwkv", "rwkv", attention_hidden_size=32)
    assert worker.call(connections_of_loading, load_as_we_do, folder) == []
    # Plain transformers does ask the mock hub, which shows that a download would be seen. Before 5.25.1 it needs an
    # optional package for that.
    assert bool(worker.call(connections_of_loading, load_as_users_do, folder)) == (find_spec("kernels") is not None)
