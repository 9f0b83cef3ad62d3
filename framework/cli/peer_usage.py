"""Tells a user of TRL, ms-swift or LLaMA-Factory what their commands and flags are called here."""

import argparse
import re
from collections.abc import Sequence
from typing import NoReturn

from framework.core.secret import hidden_arguments, scrubbed

_TRAIN = "`espalier train CONFIG`, and `espalier convert` writes that config from your job"
# The commands that only a peer has, and what takes the place of each.
PEER_COMMANDS = {
    **dict.fromkeys(["sft", "pt", "rlhf", "dpo", "kto", "grpo", "rloo", "reward", "distillation"], _TRAIN),
    "chat": "`espalier infer MODEL`",
    "env": "`espalier doctor`",
    "merge-lora": "`espalier export ADAPTER FOLDER`",
    **dict.fromkeys(["api", "deploy"], "`transformers serve FOLDER` on an export, since Espalier has no server"),
}
_FIRST_ARGUMENT = "Give the folder as the first argument, with no flag."
_ADAPTER = dict.fromkeys(["adapters", "adapter_name_or_path", "ckpt_dir"], _FIRST_ARGUMENT)
# The flags of the commands that take no config.
_FLAGS = {
    "export": {
        **_ADAPTER,
        **dict.fromkeys(["export_dir", "output_dir"], "Give the folder as the second argument, with no flag."),
        **dict.fromkeys(["push_to_hub", "hub_model_id", "export_hub_model_id"], "Here it is --push REPO."),
        "model_name_or_path": "Here it is --model, which is needed only if the base model has moved.",
        "merge_lora": "Remove it: an adapter is merged unless you give --no-merge.",
        "torch_dtype": "Here it is --dtype.",
        "use_hf": "Here it is --hub.",
    },
    "infer": {
        **_ADAPTER,
        **dict.fromkeys(["model", "model_name_or_path"], "Give it as the first argument, or the adapter in its place."),
        **{name: f"Here it is {name}=VALUE." for name in ("max_new_tokens", "temperature", "top_k", "top_p")},
        "val_dataset": "Here it is --input.",
        "result_path": "Here it is --output.",
        "default_system": "Here it is --system.",
    },
}
COMMANDS_WITH_CONFIG = "train", "eval", "preview", "sample"
_SECTION_FLAGS = {"model": "model_name_or_path", "dataset": "dataset_name"}  # In a config, these are our sections.


class CommandParser(argparse.ArgumentParser):
    """The parser of one command. If the words in `typed` hold a peer's flag, its error names our counterpart."""

    def __init__(self, command: str, summary: str, typed: Sequence[str]) -> None:
        super().__init__(f"espalier {command}", description=summary)
        self._command = command
        self._typed = typed
        self._flags = [word.partition("=")[0] for word in typed if word.startswith("--")]

    def error(self, message: str) -> NoReturn:
        from framework.config.peer_keys import peer_hint

        own = {"--help", *re.findall(r"--[\w-]+", self.format_usage())}
        flags = [flag for flag in self._flags if flag not in own]
        takes_config = self._command in COMMANDS_WITH_CONFIG
        for flag in flags:
            name = flag.lstrip("-").replace("-", "_")
            hint = (
                peer_hint(_SECTION_FLAGS.get(name, name)) if takes_config else _FLAGS.get(self._command, {}).get(name)
            )
            message += f"\n  {flag}: {hint}" if hint else ""
        if flags and takes_config:
            message += "\nSet a key of the config as dotted.key=value. `espalier convert` translates a whole command."
        for word, shown in zip(self._typed, hidden_arguments(self._typed), strict=True):
            if word != shown:
                message = re.sub(rf"(?<!\S){re.escape(word)}(?!\S)", shown.replace("\\", r"\\"), message)
        super().error(scrubbed(message))
