"""Reads the small files of a job's model, on which some of the peers' defaults depend."""

from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from framework.convert.skeleton import Skeleton, skeleton_of
from framework.core import Tokenizer, UserError, first_line
from framework.core.files import read_json_file
from framework.core.hub import Hub, Location, locate


@dataclass(frozen=True)
class ModelFiles:
    """A model in a folder or on a hub. No weights are fetched, and none of its code is run."""

    name: str
    revision: str | None = None
    hub: Hub = "auto"

    @cached_property
    def _location(self) -> Location:
        return locate(self.name, self.revision, self.hub)

    def has(self, name: str) -> bool:
        """Return whether the model has a file of this name."""
        return self._location.file(name) is not None

    @property
    def is_adapter(self) -> bool:
        """Whether the files are an adapter's."""
        return self.has("adapter_config.json") and not self.has("config.json")

    @cached_property
    def whole_config(self) -> dict[str, Any]:
        """The `config.json` of the model, or of an adapter's base."""
        if path := self._location.file("config.json"):
            return read_json_file(path)
        if path := self._location.file("adapter_config.json"):
            base = locate(read_json_file(path)["base_model_name_or_path"], hub=self.hub)
            if path := base.file("config.json"):
                return read_json_file(path)
        raise UserError("it has no config.json.")

    @cached_property
    def config(self) -> dict[str, Any]:
        """`whole_config`, with the language model's part laid over it."""
        return self.whole_config | (self.whole_config.get("text_config") or {})

    @cached_property
    def skeleton(self) -> Skeleton | None:
        """The names in the model's image towers, or None if it has none."""
        return skeleton_of(deepcopy(self.whole_config))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer."""
        from transformers import AutoTokenizer

        try:
            return AutoTokenizer.from_pretrained(
                self._location.path, revision=self._location.pinned, trust_remote_code=False
            )
        except (ImportError, ValueError) as error:
            raise UserError(first_line(error)) from None

    def rendered(self, messages: list[dict[str, Any]], for_images: bool = False) -> str | None:
        """Return what the model's own chat template writes for a dialogue, or None if it has none or refuses.

        With `for_images` it is the processor's template, if that has one.
        """
        from jinja2 import TemplateError

        from framework.models.saving.published import processor_chat_template

        template = processor_chat_template(self._location.file) if for_images else None
        try:
            return str(self.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False))
        except (TemplateError, TypeError, ValueError):
            return None
