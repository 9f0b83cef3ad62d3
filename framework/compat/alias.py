"""An attribute that stands for another one."""

from typing import Any


def resolve(start: Any, path: str) -> Any:
    """Follow a dotted path such as `engine.load().strategy`, in which `()` calls a method."""
    for part in filter(None, path.split(".")):
        start = getattr(start, part.removesuffix("()"))
        if part.endswith("()"):
            start = start()
    return start


class Alias(property):
    """Reads and writes the attribute at the end of a dotted path."""

    def __init__(self, path: str) -> None:
        owner, _, name = path.rpartition(".")
        super().__init__(
            lambda instance: resolve(instance, path),
            lambda instance, value: setattr(resolve(instance, owner), name, value),
        )
