"""The reward for JSON that fits a schema."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framework.config import Name
from framework.core.files import read_json_file
from framework.data.tokens.replies import answer_of
from framework.rl.rewards.answers.json_values import read_json
from framework.rl.rewards.base import REWARDS, RuleReward, TextOrMessages

if TYPE_CHECKING:
    from referencing import Resource


@REWARDS.register_module(module_name="json-schema")
class JsonSchema(RuleReward):
    """Gives 1 if the answer, bare or as one code block, is JSON that fits `schema`, which is an object or a file."""

    needs_answer = True
    only_shapes = True

    def __init__(self, schema: dict[str, Any] | Name) -> None:
        import jsonschema
        import referencing.jsonschema

        document = read_json_file(Path(schema).expanduser()) if isinstance(schema, str) else schema
        self.file_content = document if isinstance(schema, str) else None
        validator = jsonschema.validators.validator_for(document)
        try:
            validator.check_schema(document)
        except jsonschema.SchemaError as error:
            raise ValueError(f"'schema' is no JSON Schema: {error.message}.") from None
        if not (isinstance(document, dict) and document.keys() & validator.VALIDATORS.keys()):
            raise ValueError("'schema' has no keyword such as 'type', so all JSON would fit. Give the schema itself.")
        registry = referencing.Registry[Any]()  # An empty one fetches no reference.
        root = referencing.Resource.from_contents(document, referencing.jsonschema.DRAFT202012)
        for reference in _dangling_references(root, registry.resolver_with_root(root)):
            raise ValueError(f"'schema' has no part '{reference}', and nothing is fetched. Put it under '$defs'.")
        self.validator = validator(read_json(json.dumps(document)), registry=registry)

    def __call__(self, completions: Sequence[TextOrMessages]) -> list[float]:
        return [float(self._fits(answer_of(completion))) for completion in completions]

    def _fits(self, text: str) -> bool:
        try:
            return self.validator.is_valid(read_json(text))
        except (ArithmeticError, RecursionError, ValueError):
            return False


def _dangling_references(part: "Resource[Any]", resolver: Any) -> Iterator[str]:
    from referencing.exceptions import Unresolvable

    if isinstance(part.contents, dict) and (reference := part.contents.get("$ref")):
        try:
            resolver.lookup(reference)
        except Unresolvable:
            yield reference
    for child in part.subresources():
        yield from _dangling_references(child, resolver.in_subresource(child))
