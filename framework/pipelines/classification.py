"""The pipeline of classifiers."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from framework.data import Example, RowError
from framework.data.layouts.class_layouts import INPUT_FIELDS, Labelled, read_input
from framework.data.layouts.values import is_filled
from framework.data.tokens.class_encoder import ClassEncoder
from framework.models import TextClassifierSource
from framework.models.manifest import PIPELINE
from framework.pipelines.base import PIPELINES, count_option
from framework.pipelines.scoring import ScoringPipeline


@PIPELINES.register_module("text-classification", PIPELINE)
class TextClassificationPipeline(ScoringPipeline):
    """Takes a text, `text` with `text_pair`, or `messages`, and gives `labels` and their `scores`, likeliest first.

    The scores add up to 1, unless the model gives several labels: each is then the probability of its own class.
    """

    model_type = "text-classifier"
    source: TextClassifierSource

    @cached_property
    def encoder(self) -> ClassEncoder:
        options = self.manifest.get("chat_template_kwargs")
        return ClassEncoder(self.tokenizer, True, options, self.manifest.get("system_prompt"), self.source.takes_chats)

    def is_one_input(self, inputs: Sequence[object]) -> bool:
        return bool(inputs) and isinstance(inputs[0], Mapping) and "role" in inputs[0]

    def preprocess(self, one: object, options: dict[str, Any]) -> Example:
        fields = one if isinstance(one, Mapping) else {"text" if isinstance(one, str) else "messages": one}
        present = [names for names in INPUT_FIELDS if all(name in fields for name in names)]
        if not present:
            raise RowError("it has no field 'text' or 'messages'. Add one, or name the field that holds it.")
        row = read_input(fields, *max(present, key=lambda names: all(is_filled(fields[name]) for name in names)))
        if row.dialogue is not None and not self.source.takes_chats and self.manifest:
            if [message["role"] for message in row.dialogue.messages] != ["user"]:
                raise RowError("it is a chat, and this model was trained on plain text. Give the text to classify.")
            row = Labelled(row.texts)
        example = self.encoder.example(0, "", (row, self.max_length))
        positions = self.source.positions
        if positions and example.length > positions:
            raise RowError(f"it has {example.length:,} tokens, and the model {positions:,} positions. Shorten it.")
        return example

    def forward(self, prepared: list[Any], options: dict[str, Any]) -> list[dict[str, Any]]:
        """Return each input's classes. The option `top_k` keeps only so many of them."""
        classes = self.source.classes
        assert classes is not None
        count = count_option(options, "top_k")
        logits = self.values(prepared, {name: value for name, value in options.items() if name != "top_k"})
        logits = logits.reshape(len(prepared), -1)
        is_binary = classes.is_multi_label or len(classes.names) == 1
        scores = logits.sigmoid() if is_binary else logits.softmax(1)
        order = logits.argsort(dim=1, descending=True, stable=True)[:, :count]
        return [
            {"labels": [classes.names[index] for index in indices], "scores": values}
            for indices, values in zip(order.tolist(), scores.gather(1, order).tolist(), strict=True)
        ]
