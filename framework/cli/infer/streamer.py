"""Prints an answer while it is generated."""

import re

import numpy as np
from torch import Tensor
from transformers.generation import BaseStreamer

from framework.core.console import printable
from framework.ops import Tokens
from framework.pipelines import TextGenerationPipeline

# Later tokens may still turn these into a marker, a channel's header or a whole character.
_UNSETTLED_END = re.compile(r"(?:<[^\s]{0,40}|\[[A-Z/_]{0,16}|\ufffd{1,4}|\s{1,40})\Z")
_LONGEST_UNSETTLED = 41
# The whole answer is parsed each time, so a long one is printed whenever it has grown by this share.
_GROWTH = 1 / 256


class Streamer(BaseStreamer):
    """Prints the pipeline's text of one answer, with control characters escaped to protect the terminal."""

    def __init__(self, pipe: TextGenerationPipeline) -> None:
        self._pipe = pipe
        self._prompt: Tokens | None = None
        self._answer: list[int] = []
        self._printed = ""
        self._due = 0

    def put(self, value: Tensor) -> None:
        """Take the prompt at the first call, and then each token."""
        tokens = value.flatten().tolist()
        if self._prompt is None:
            self._prompt = np.array(tokens, np.int32)
            return
        self._answer += [token for token in tokens if token not in self._pipe.stop_tokens]
        if len(self._answer) >= self._due:
            text = self._text()
            unsettled = _UNSETTLED_END.search(text, max(0, len(text) - _LONGEST_UNSETTLED))
            settled = text[: unsettled.start() if unsettled else None]
            if settled.startswith(self._printed):
                self._print(settled, "")
            self._due = int(len(self._answer) * (1 + _GROWTH))

    def end(self) -> None:
        """Print the rest."""
        self._print(self._text(), "\n")

    def _text(self) -> str:
        return "" if self._prompt is None else self._pipe.text_of(self._prompt, self._answer, self._pipe.defaults)

    def _print(self, text: str, end: str) -> None:
        shared = self._printed
        while not text.startswith(shared):  # What looked like text has turned out to be a marker.
            shared = shared[:-1]
        print(printable(text[len(shared) :]), end=end, flush=True)
        self._printed = text
