"""Runs jobs in one peer, in that peer's environment: `python worker.py PEER REQUEST.json RESULT.json`.

The peer is imported once, and each job runs in a fork of this process, since the peers patch the libraries they use.
"""

import dataclasses
import importlib
import importlib.machinery
import importlib.util
import json
import multiprocessing
import os
import runpy
import shlex
import sys
import types
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
import yaml

_SAME_DRAWS = Path(__file__).parents[2] / "tests/convert/same_draws.py"
_PACKAGES = {"TRL": "trl", "ms-swift": "ms-swift", "LLaMA-Factory": "llamafactory"}
# TRL has no command for these, and its examples call their trainers.
_TRL_EXPERIMENTAL = "cpo", "gkd", "orpo"
_TRL_COMMANDS = "sft", "dpo", "kto", "reward", "grpo", "rloo", "distillation"
_SWIFT_COMMANDS = {"sft": "sft_main", "pt": "pretrain_main", "rlhf": "rlhf_main"}

Train = Callable[[str, Path], None]
# A function that trains, and for each command the dataclasses of its settings.
Peer = tuple[Train, dict[str, list[type]]]


def _trl() -> Peer:
    import datasets
    import trl

    scripts = {name: importlib.import_module(f"trl.scripts.{name}") for name in _TRL_COMMANDS}
    modules = {name: importlib.import_module(f"trl.experimental.{name}") for name in _TRL_EXPERIMENTAL}
    classes = {name: list(script.make_parser().dataclass_types) for name, script in scripts.items()}
    for name, module in modules.items():
        classes[name] = [trl.ScriptArguments, getattr(module, f"{name.upper()}Config"), trl.ModelConfig]

    def train(command: str, path: Path) -> None:
        parsed = trl.TrlParser(classes[command]).parse_args_and_config(["--config", str(path)])
        if command in scripts:
            scripts[command].main(*parsed)
            return
        data, settings, model = parsed
        teacher = {"teacher_model": settings.teacher_model_name_or_path} if command == "gkd" else {}
        getattr(modules[command], f"{command.upper()}Trainer")(
            model=transformers.AutoModelForCausalLM.from_pretrained(model.model_name_or_path),
            args=settings,
            train_dataset=datasets.load_dataset(data.dataset_name)[data.dataset_train_split],
            processing_class=transformers.AutoTokenizer.from_pretrained(model.model_name_or_path),
            peft_config=trl.get_peft_config(model),
            **teacher,
        ).train()

    return train, classes


def _swift() -> Peer:
    pipelines = importlib.import_module("swift.pipelines")
    arguments = importlib.import_module("swift.arguments")
    mains = {command: getattr(pipelines, name) for command, name in _SWIFT_COMMANDS.items()}
    for name in ("dpo", "cpo", "orpo", "kto", "reward", "gkd", "grpo"):
        importlib.import_module(f"swift.rlhf_trainers.{name}_trainer")
    # It has the id of Qwen's own placeholder built in, which a tiny vocabulary does not reach.
    template = importlib.import_module("swift.template.templates.qwen").Qwen2VLTemplate
    template.image_token_id = property(lambda self: self.processor.image_token_id)

    def train(command: str, path: Path) -> None:
        words = shlex.split(path.read_text())
        start = words.index("swift")
        os.environ.update(word.partition("=")[::2] for word in words[:start])
        mains[command](words[start + 2 :])

    return train, {
        "sft": [arguments.SftArguments],
        "pt": [arguments.PretrainArguments],
        "rlhf": [arguments.RLHFArguments],
    }


def _llama_factory() -> Peer:
    # It imports torchaudio whatever it trains.
    audio = sys.modules["torchaudio"] = types.ModuleType("torchaudio")
    audio.__spec__ = importlib.machinery.ModuleSpec("torchaudio", None)
    tuner = importlib.import_module("llamafactory.train.tuner")
    hparams = importlib.import_module("llamafactory.hparams")

    def train(command: str, path: Path) -> None:
        tuner.run_exp(yaml.safe_load(path.read_text()))

    kinds = "Model", "Data", "Training", "Finetuning", "Generating"
    return train, {"train": [getattr(hparams, f"{kind}Arguments") for kind in kinds]}


def _leave_out_video() -> None:
    """Qwen's processor and `qwen_vl_utils` need torchvision only for video, and PyPI has no build of it for the CPU."""
    attributes = transformers.ProcessorMixin.get_attributes.__func__
    transformers.ProcessorMixin.get_attributes = classmethod(
        lambda kind: [name for name in attributes(kind) if name != "video_processor"]
    )
    transformers.ProcessorMixin.video_processor = types.SimpleNamespace(merge_size=2)
    if importlib.util.find_spec("qwen_vl_utils") and not importlib.util.find_spec("torchvision"):
        absent = "torchvision", "torchvision.transforms"
        sys.modules.update(dict.fromkeys(absent, mock.Mock()))
        importlib.import_module("qwen_vl_utils")
        for name in absent:
            del sys.modules[name]


def _mend_old_trl() -> None:
    """TRL 0.24 takes the pair that transformers 5 returns for a package's presence, and any pair is true."""
    flags = vars(importlib.import_module("trl.import_utils"))
    for name, value in flags.items():
        if name.endswith("_available") and isinstance(value, tuple):
            flags[name] = value[0]


def _defaults(classes: list[type]) -> dict[str, Any]:
    """Return the settings' defaults as JSON, without those that are None."""
    values = {}
    for field in (field for one in classes for field in dataclasses.fields(one) if field.init):
        value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if value is not None and value is not dataclasses.MISSING:
            values[field.name] = getattr(value, "value", value)
    return values


def _run(train: Train, name: str, job: Mapping[str, str]) -> None:
    """Run a job with its output in `NAME.log`, and write each step's loss and gradient's norm to `NAME.run`."""
    with Path(f"{name}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    run: dict[str, list[float]] = {"loss": [], "grad_norm": []}
    same_draws = runpy.run_path(str(_SAME_DRAWS))

    def keep(handler: object, arguments: object, state: object, control: object, logs: Mapping[str, float]) -> object:
        if "loss" in logs:
            for name, values in run.items():
                values.append(float(f"{logs[name]:.8g}"))
        return control

    def generate(model: object, input_ids: torch.Tensor, attention_mask: torch.Tensor, **options: Any) -> object:
        settings = options["generation_config"]
        replies = same_draws["Replies"]()
        prompts = (ids[mask.bool()] for ids, mask in zip(input_ids, attention_mask, strict=True))
        drawn = [torch.tensor(replies(prompt, settings.max_new_tokens)) for prompt in prompts]
        padded = torch.nn.utils.rnn.pad_sequence(drawn, batch_first=True, padding_value=settings.pad_token_id)
        sequences = torch.cat([input_ids, padded], dim=1)
        wants_record = settings.return_dict_in_generate or options.get("return_dict_in_generate")
        return transformers.generation.GenerateDecoderOnlyOutput(sequences) if wants_record else sequences

    transformers.trainer_callback.CallbackHandler.on_log = keep
    torch.nn.init.kaiming_uniform_ = same_draws["draw_by_shape"]
    transformers.GenerationMixin.generate = generate
    train(job["command"], Path(job["file"]))
    Path(f"{name}.run").write_text(json.dumps(run))


def main() -> None:
    """Run the request's jobs, and write their runs, the peer's defaults and its versions. A failed job has None."""
    peer, request, result = sys.argv[1:]
    if peer != "TRL":
        _mend_old_trl()
        _leave_out_video()
    train, classes = {"TRL": _trl, "ms-swift": _swift, "LLaMA-Factory": _llama_factory}[peer]()
    runs = {}
    for name, job in json.loads(Path(request).read_text()).items():
        process = multiprocessing.get_context("fork").Process(target=_run, args=(train, name, job))
        process.start()
        process.join()
        runs[name] = None if process.exitcode else json.loads(Path(f"{name}.run").read_text())
    versions = {name: metadata.version(name) for name in (_PACKAGES[peer], "torch", "transformers", "peft", "trl")}
    defaults = {command: _defaults(group) for command, group in classes.items()}
    Path(result).write_text(json.dumps({"versions": versions, "jobs": runs, "defaults": defaults}))


if __name__ == "__main__":
    main()
