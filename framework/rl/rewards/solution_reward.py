"""What the rewards have in common that compare an answer with the column `solution`."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress

from framework.data.tokens.replies import answer_of
from framework.rl.rewards.answers.comparison import Question
from framework.rl.rewards.answers.final_answer import within_tags
from framework.rl.rewards.answers.json_values import is_json_of
from framework.rl.rewards.base import RuleReward, TextOrMessages

Scalar = str | int | float


class SolutionReward(RuleReward):
    """Gives 1 if the answer fits the column `solution`, 0 if it does not, and None where it cannot use that.

    A list holds several right answers. An object, or a list with objects or lists in it, is one JSON value.
    """

    needs_answer = True

    def __call__(
        self, completions: Sequence[TextOrMessages], solution: Sequence[object], prompts: Sequence[TextOrMessages] = ()
    ) -> list[float | None]:
        questions = list(map(_question, prompts)) or [""] * len(completions)
        return [
            None if self.objection(one) else float(self._fits(self.part_to_judge(answer_of(completion)), one, question))
            for completion, one, question in zip(completions, solution, questions, strict=True)
        ]

    def objection(self, solution: object) -> str | None:
        """Return why a solution would not earn 1 against itself, or the empty answer would. It follows "it"."""
        if alternatives := _alternatives(solution):
            return next(filter(None, map(self.objection, alternatives)), None)
        if isinstance(solution, dict) or (isinstance(solution, list) and solution):
            return None if is_json_of(json.dumps(solution), solution) else "holds a number that JSON cannot write"
        if isinstance(solution, float) and not math.isfinite(solution):
            return "is no finite number"
        if not isinstance(solution, Scalar) or not str(solution).strip():
            return "is empty"
        if any(not self.objection(text) for text in _texts_in(solution)):
            return None
        return self.objection_to_scalar(solution)

    def part_to_judge(self, answer: str) -> str:
        """Return the part of an answer that is compared."""
        return answer

    def objection_to_scalar(self, solution: Scalar) -> str | None:
        """Do the same for a text that is not empty, a number or a truth value."""
        raise NotImplementedError

    def is_right(self, answer: str, solution: Scalar, question: str) -> bool:
        """Return whether an answer, which is not empty and holds no reasoning, fits a solution without objection."""
        raise NotImplementedError

    def _fits(self, answer: str, solution: object, question: str) -> bool:
        if texts := _texts_in(solution):
            is_whole = Question(question).asks_for_several
            return _is_same_object(answer, str(solution)) or any(
                self._fits(answer, one, question)
                for one in ([", ".join(texts)] if is_whole else texts)
                if not self.objection(one)
            )
        if isinstance(solution, Scalar):
            return bool(answer) and (_is_same_object(answer, solution) or self.is_right(answer, solution, question))
        return is_json_of(within_tags(answer).strip(), solution) or any(
            self._fits(answer, one, question) for one in _alternatives(solution)
        )


def _question(prompt: TextOrMessages) -> str:
    if isinstance(prompt, str):
        return prompt
    return next((str(message["content"]) for message in reversed(prompt) if message["role"] == "user"), "")


def _alternatives(solution: object) -> list[object]:
    return solution if isinstance(solution, list) and not any(isinstance(one, dict | list) for one in solution) else []


def _texts_in(solution: object) -> list[str]:
    """Return the items of a list of texts that is stored as JSON text. A list of numbers may be an interval."""
    if isinstance(solution, str) and solution.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            items = json.loads(solution)
            return items if all(isinstance(item, str) for item in items) else []
    return []


def _is_same_object(answer: str, solution: Scalar) -> bool:
    """A table holds an object or a list as its text."""
    if isinstance(solution, str) and solution.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            return is_json_of(within_tags(answer).strip(), json.loads(solution))
    return False
