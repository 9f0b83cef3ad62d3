"""What the sections of the schema have in common."""

from typing import Any

Component = Any
"""A section `{type, ...}`, which is checked against the signature of the registered class that it names."""
MAY_CHANGE_ON_RESUME = "may_change_on_resume"


def may_change_on_resume(*subkeys: str) -> dict[str, tuple[str, ...]]:
    """Return field metadata that lets a key, with all that is under it, differ when a run resumes.

    A component's section has no fields to mark, so its field names the dotted `subkeys` that alone may differ.
    """
    return {MAY_CHANGE_ON_RESUME: subkeys}
