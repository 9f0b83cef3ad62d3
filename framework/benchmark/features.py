"""The rows of `espalier benchmark wide`: each feature with its peer, its two sizes, and what it makes of pairs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from framework.benchmark.job import Record

_DOCUMENTS_PER_QUERY = 8


@dataclass(frozen=True)
class Size:
    """The work of one run: `steps` times `rows`."""

    rows: int
    steps: int = 1
    lora: bool = False

    def __str__(self) -> str:
        rows = f"{self.rows:,} {'row' if self.rows == 1 else 'rows'}"
        return (rows if self.steps == 1 else f"{self.steps} steps of {rows}") + (", LoRA" if self.lora else "")


@dataclass(frozen=True)
class Feature:
    """Something that users do, and the library that they would otherwise do it with.

    Attributes:
        peer: The peer's variant, without the suffix that says how it is tuned.
        record: Makes the feature's record from all pairs and the index of one.
        peer_batch_size: The rows of the peer's micro-batch, if not its variant's default.
    """

    peer: str
    record: Callable[[Sequence[Record], int], Record]
    small: Size
    large: Size
    peer_batch_size: int | None = None


def numbered(pairs: Sequence[Record], count: int) -> list[Record]:
    """Return `count` pairs. When the file's run out, they come again with a number before each text."""
    records = list(pairs[:count])
    for index in range(len(records), count):
        lap, place = divmod(index, len(pairs))
        fields = pairs[place].items()
        records.append(
            {name: [{**one, "content": f"({lap}) {one['content']}"} for one in turns] for name, turns in fields}
        )
    return records


def _text(pair: Record, field: str) -> str:
    return pair[field][-1]["content"]


def _pair(pairs: Sequence[Record], index: int) -> Record:
    return pairs[index]


def _chat(pairs: Sequence[Record], index: int) -> Record:
    return {"prompt": pairs[index]["prompt"], "completion": pairs[index]["chosen"]}


def _labelled_chat(pairs: Sequence[Record], index: int) -> Record:
    is_good = index % 2 == 0
    answer = pairs[index]["chosen" if is_good else "rejected"]
    return {"prompt": pairs[index]["prompt"], "completion": answer, "label": is_good}


def _prompt(pairs: Sequence[Record], index: int) -> Record:
    return {"prompt": pairs[index]["prompt"]}


def _messages(pairs: Sequence[Record], index: int) -> Record:
    return {"messages": pairs[index]["prompt"]}


def _document(pairs: Sequence[Record], index: int) -> Record:
    return {"text": _text(pairs[index], "chosen")}


def _query_and_positive(pairs: Sequence[Record], index: int) -> Record:
    return {"query": _text(pairs[index], "prompt"), "positive": _text(pairs[index], "chosen")}


def _triple(pairs: Sequence[Record], index: int) -> Record:
    return _query_and_positive(pairs, index) | {"negatives": [_text(pairs[index - 1], "rejected")]}


def _query_and_documents(pairs: Sequence[Record], index: int) -> Record:
    others = (pairs[(index + offset) % len(pairs)] for offset in range(_DOCUMENTS_PER_QUERY))
    return {"query": _text(pairs[index], "prompt"), "documents": [_text(pair, "chosen") for pair in others]}


_TRL = "trl-micro-batches"
FEATURES = {
    "sft": Feature(_TRL, _chat, Size(2, 3), Size(16, 3)),
    "dpo": Feature(_TRL, _pair, Size(1, 3), Size(8, 3)),
    "kto": Feature(_TRL, _labelled_chat, Size(2, 3), Size(8, 3)),
    "reward": Feature(_TRL, _pair, Size(1, 3), Size(8, 3)),
    "grpo": Feature(_TRL, _prompt, Size(1), Size(4, 2), peer_batch_size=4),
    "distill": Feature(_TRL, _chat, Size(2, 2), Size(8, 3)),
    "distill-online": Feature(_TRL, _prompt, Size(2), Size(8, 2), peer_batch_size=2),
    "embedding": Feature("st", _query_and_positive, Size(8, 4), Size(64, 4)),
    "reranker": Feature("st", _triple, Size(4, 4), Size(32, 4)),
    "evaluate": Feature("trl", _chat, Size(4), Size(128)),
    "generate": Feature("transformers", _messages, Size(1), Size(128)),
    "embed": Feature("st", _document, Size(8), Size(4096)),
    "rerank": Feature("st", _query_and_documents, Size(1), Size(256)),
    "mine": Feature("st", _query_and_positive, Size(64), Size(2048)),
    "tokenize": Feature("trl", _chat, Size(100), Size(20_000)),
    "save": Feature("trl", _chat, Size(1, lora=True), Size(1)),
    "export": Feature("trl", _chat, Size(1, lora=True), Size(1)),
    "first-step": Feature("trl", _chat, Size(100), Size(20_000)),
}
