"""Plays episodes without a model: a script gives the replies, as a stock chat template writes them."""

import functools
from types import SimpleNamespace

from framework.config import Checker, Rollout
from framework.config.frozen import frozen_section
from framework.data import Dialogue, PromptEncoder
from framework.engine import Sample
from framework.rl.environments import environments_of
from framework.rl.source import RolloutSource, check_rollout
from tests.support.rows import tokenizer_for
from tests.support.runs import user


def call(name, **arguments):
    """Return the assistant's message that makes this call."""
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}


@functools.cache
def _tokenizer(template):
    return tokenizer_for(template)


class Table:
    """A `RolloutSource` with these keys of `train.rollout`, and the policy that follows scripts."""

    share = (0, 1)

    def __init__(self, template="qwen2_5", rewards=({"type": "regex", "pattern": "."},), **rollout):
        checker = Checker()
        train = {"rewards": list(rewards), "rollout": checker.section(Rollout, rollout, "train.rollout")}
        check_rollout(checker, train)
        checker.finish()
        train["rollout"] = frozen_section(Rollout, train["rollout"])
        tools = environments_of(train["rollout"]).toolbox.descriptions
        self.encoder = PromptEncoder(_tokenizer(template), {}, tools)
        self.stop_tokens = self.encoder.stop_tokens
        self.source = RolloutSource(SimpleNamespace(train=SimpleNamespace(**train)), self.encoder, None)
        self._written = {}

    def play(self, scripts, rows=({},), step=0):
        """Return the rollouts of a group for each row's columns. Each script is the turns of one of its episodes."""
        self.scripts = scripts
        examples = []
        for number, columns in enumerate(rows, 1):
            example = self.encoder.example(
                number, f"row {number}", self.encoder.draft([Dialogue([user("Go")])], 10**5)[0]
            )
            example.extras["columns"] = columns
            examples.append(example)
        return self.source.rollouts(examples, len(scripts), (0, step), self, None)

    def serve(self, feed):
        while not feed.is_finished:
            for key, request in feed.take(1):
                turns = self.scripts[key.sample][key.turn :]
                feed.give(key, Sample(self._ids(turns[0])[: request.limit] if turns else []))

    def _ids(self, message):
        if repr(message) not in self._written:
            turn = self.encoder.template.turn(Dialogue([user("Go"), message], tools=self.encoder.tools or None), 1)
            ids = self.encoder.vocabulary.ids(turn.answer) + self.stop_tokens[:1]
            end = next(index for index, token in enumerate(ids) if token in self.stop_tokens)
            self._written[repr(message)] = ids[: end + 1]
        return self._written[repr(message)]
