"""One episode, as a coroutine: the model answers, its calls are run, and it goes on with their results."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from framework.config import Rollout
from framework.core import DataError, warn
from framework.core.loop_clock import LOOP_CLOCK
from framework.data import PromptEncoder, RowError
from framework.data.layouts.messages import Message
from framework.data.tokens.replies import Reply, ReplyParser
from framework.engine import Request, Sample
from framework.ops import Tokens
from framework.rl.calling.caller import Caller, Habits, Until
from framework.rl.calling.draws import seed_from
from framework.rl.calling.faults import Fault
from framework.rl.calling.own_state import ToolOwners
from framework.rl.environments.choice import COLUMN, Environments
from framework.rl.environments.instances import Instance
from framework.rl.episodes import Episode, TurnKey
from framework.rl.tools import Result

RETRY_SECONDS = 0.5, 1.5, 4.0
"""The pauses before the further tries of an episode that has lost a connection."""
_TRIES_AFTER_STALLS = 8
_STALL_THAT_LOSES_CONNECTIONS = 10.0
"""A server drops a client that answers no ping for some time, which is 20 seconds in uvicorn."""
_MOST_CHARACTERS_PER_TOKEN = 64


@dataclass(frozen=True)
class Stage:
    """What all episodes of a run share.

    Attributes:
        encoder: The encoder that has tokenized the rows, which also writes the prompts of later turns.
        positions: The length of the longest sequence that the model takes, or None for no limit.
        keeps_instances: Whether a reward function takes the environments' instances.
    """

    settings: Rollout
    encoder: PromptEncoder
    parser: ReplyParser
    positions: int | None
    environments: Environments
    owners: ToolOwners
    habits: Habits
    keeps_instances: bool


@dataclass(frozen=True)
class _Pause:
    until: float

    def poll(self) -> bool:
        """Return whether the pause is over."""
        return time.monotonic() >= self.until


class Play:
    """Runs an episode on this rank.

    Attributes:
        episode: Its record.
        instance: Its environment.
        fault: What has ended it, if that was not the model or a limit.
    """

    def __init__(self, stage: Stage, episode: Episode, stop_tokens: Collection[int]) -> None:
        self.stage = stage
        self.episode = episode
        self.stop_tokens = stop_tokens
        self.columns = episode.row.extras["columns"]
        self.environment = stage.environments.of(self.columns, episode.row.place)
        self.instance = Instance()
        self.fault: Fault | None = None
        self._caller = Caller(stage.habits, episode.seed, stage.settings.timeout)
        self._is_open = False

    async def run(self) -> None:
        """Play the episode, and again from its start if a connection is lost or a stall of the loop has ended it."""
        pauses = list(RETRY_SECONDS)
        spare_tries = _TRIES_AFTER_STALLS
        while True:
            is_due_to_stall = await self._try()
            if is_due_to_stall and spare_tries:
                spare_tries -= 1
            elif pauses and self.fault and self.fault.is_lost_connection:
                await Until(_Pause(time.monotonic() + pauses.pop(0)))
            else:
                return

    async def _try(self) -> bool:
        """Play the episode once, and return whether it had a fault that a stall of the event loop explains."""
        self.fault = None
        self.episode = Episode(self.episode.row, self.episode.seed, group=self.episode.group)
        stalled_before = LOOP_CLOCK.stalled_seconds()
        is_due_to_stall = False
        try:
            await self._play()
        except Fault as fault:
            self.fault = fault
            self.episode.fault = str(fault)
            self.episode.fault_source = fault.source
            was_silent = LOOP_CLOCK.stalled_seconds() - stalled_before > _STALL_THAT_LOSES_CONNECTIONS
            is_late = fault.is_clients_timeout and self._caller.was_held_up
            is_due_to_stall = is_late or (fault.is_lost_connection and was_silent)
        self.episode.used = self._caller.called | ({self.fault.source} if self.fault else set())
        self.episode.outcomes = self._caller.outcomes
        if self.fault or not (self.stage.keeps_instances and self.environment.outlasts_episode):
            await self.close()
        return is_due_to_stall

    async def close(self) -> None:
        """Close the instance, unless that is done. The episode's result stands, whatever happens here."""
        if self._is_open:
            self._is_open = False
            self._caller.cancel()
            try:
                await self.instance.close()
            except Fault as fault:
                warn(f"{fault}. The episode's result stands, but what it held may not have been freed.")
        await self._caller.close()  # A step that stops may have come upon an earlier `close` that is under way.

    async def _play(self) -> None:
        episode = self.episode
        self._caller = Caller(self.stage.habits, episode.seed, self.stage.settings.timeout)
        self._functions = self.stage.owners.for_episode()
        self.instance = self.environment.instance(self._caller)
        self._is_open = True
        prompt: Tokens | None = await self._begin()
        while prompt is not None:
            reply = await self._sample(prompt)
            answers = [] if reply is None or episode.is_truncated else await self._answer(reply)
            prompt = self._go_on(answers) if answers else None
        episode.has_answer = not episode.is_truncated and "call_error" not in episode.messages[-1]
        episode.own_reward = await self.instance.reward()

    async def _begin(self) -> Tokens:
        """Reset the environment, and return the first prompt."""
        episode = self.episode
        environments = self.stage.environments
        self._dialogue = self.stage.encoder.dialogue_of(episode.row)
        episode.prompt = list(self._dialogue.messages)
        episode.tools = environments.offered(self.environment)
        if not environments.by_name:
            return episode.row.sequences[0].input_ids
        hidden = () if None in environments.by_name else (COLUMN,)
        row = {name: value for name, value in self.columns.items() if name not in hidden}
        text = await self.instance.reset(row, seed_from(*episode.seed[:-1], "reset"))
        last = episode.prompt[-1]
        episode.prompt[-1] = {
            **last,
            "content": last["content"] + self._as_plain_text(text, self.stage.positions or 2**20),
        }
        if not any(message["content"] for message in episode.prompt):
            raise DataError(
                f"{episode.row.place}: the row has no prompt, and the environment's reset returned no text."
            )
        self._dialogue = replace(self._dialogue, tools=episode.tools or self._dialogue.tools, from_text=False)
        source = f"'reset' of the environment {self.environment.name}"
        ids = self._rendered(episode.prompt)
        if ids is None:
            raise Fault(source, "returned a text that the chat template refuses")
        ids = np.concatenate([ids, np.array(self._prefill, np.int32)])
        if (added := len(ids) - episode.row.length) > self.stage.settings.max_reset_tokens:
            raise Fault(source, f"added {added:,} tokens to the prompt. Raise train.rollout.max_reset_tokens")
        if self.stage.positions and len(ids) >= self.stage.positions:
            raise Fault(source, f"returned a text that fills all {self.stage.positions:,} positions of the model")
        return ids

    @property
    def _prefill(self) -> list[int]:
        """The start of the model's first reply, which a row may give."""
        return [] if self.episode.turns else self.episode.row.extras.get("prefill", [])

    async def _sample(self, prompt: Tokens) -> Reply | None:
        """Add the model's next turn. A policy of given replies may have none left."""
        episode = self.episode
        key = TurnKey(episode.row.row, episode.seed[-1], len(episode.turns))
        may_go_on = episode.tools or self.stage.environments.by_name
        dialogue = key[:2] if may_go_on else None
        request = Request(prompt, self._room(prompt), (*episode.seed, key.turn), dialogue, episode.row.images)
        drawn: Sample = await Until((key, request))
        episode.is_truncated = not (drawn.tokens and drawn.tokens[-1] in self.stop_tokens)
        if not drawn.tokens:
            episode.lacks_turn = True
            # Results that the model has not answered earn no reward. They stay in `messages`, for the user to read.
            while episode.scored and episode.scored[-1]["role"] != "assistant":
                episode.scored.pop()
            return None
        prefill = self._prefill
        reply = self.stage.parser(prompt[: len(prompt) - len(prefill)], prefill + drawn.tokens, episode.tools)
        episode.turns.append((prompt, drawn))
        episode.messages.append(reply.message)
        episode.scored.append(reply.scored)
        episode.text = reply.text
        return reply

    async def _answer(self, reply: Reply) -> list[Message]:
        """Return what the tools or the environment say to a turn. With nothing, the episode ends."""
        episode = self.episode
        calls = reply.message.get("tool_calls", ())
        episode.calls += len(calls) + bool(reply.call_error)
        if reply.call_error:
            episode.failed_calls += 1
            message = self.stage.parser.error_message(reply)
            return [{**message, "content": self._as_plain_text(message["content"])}]
        if not calls:
            said = await self.instance.step(reply.message)
            return [] if said is None else [{"role": "user", "content": self._as_plain_text(said.text)}]
        episode.is_truncated = len(episode.turns) > self.stage.settings.max_tool_turns
        answers: list[Message] = []
        for call in calls:
            # Mistral's template wants nine characters.
            call.setdefault("id", f"call{len(episode.messages) + len(answers):05d}")
            if not (episode.is_truncated or self.instance.is_done):
                result = await self._call(call["function"])
                episode.failed_calls += result.is_error
                content = self._as_plain_text(result.text)
                name = call["function"]["name"]
                answers.append({"role": "tool", "name": name, "tool_call_id": call["id"], "content": content})
        return answers

    async def _call(self, function: Mapping[str, Any]) -> Result:
        name = function["name"]
        names = [tool["function"]["name"] for tool in self.episode.tools]
        if name not in names:
            return Result(f"Error: LookupError: there is no tool '{name}'. The tools are: {', '.join(names)}", True)
        if not isinstance(function["arguments"], Mapping):
            return Result("Error: TypeError: the arguments should be an object", True)
        if name not in self._functions:
            return await self.instance.call(name, function["arguments"])
        tool = self.stage.environments.toolbox.tools[name]
        return await tool.call(self._caller, f"the tool '{name}'", self._functions[name], function["arguments"])

    def _go_on(self, answers: list[Message]) -> Tokens | None:
        """Add the answers to a turn, and return the next prompt, or None if the episode ends here."""
        episode = self.episode
        prompt = None
        if not self.instance.is_done:
            if len(episode.turns) <= self.stage.settings.max_tool_turns:
                prompt = self._rendered([*episode.dialogue, *answers])
            if prompt is None or self._room(prompt) <= 0:
                episode.is_truncated = True
                return None  # The model has not seen the answers, so they must earn no reward.
        episode.messages += answers
        episode.scored += answers
        return prompt

    def _room(self, prompt: Tokens) -> int:
        """Return how many tokens may be drawn after `prompt`."""
        turns = self.episode.turns
        used = max(len(self.episode.tokens), len(prompt) - len(turns[0][0])) if turns else 0
        room = self.stage.settings.max_new_tokens - used
        return min(room, self.stage.positions - len(prompt)) if self.stage.positions else room

    def _as_plain_text(self, text: str, most_tokens: int | None = None) -> str:
        """Keep a result from ending its turn with one of the template's tokens, or from filling the memory."""
        most_tokens = most_tokens or self.stage.settings.max_new_tokens
        text = text[: _MOST_CHARACTERS_PER_TOKEN * most_tokens].encode(errors="replace").decode()
        if self.stage.encoder.keeps_text:
            return text
        return self.stage.encoder.template.typed_marker.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text)

    def _rendered(self, messages: list[Message]) -> Tokens | None:
        try:
            return self.stage.encoder.prompt_sequence(replace(self._dialogue, messages=messages)).input_ids
        except (RowError, TypeError):  # The model has written what the template, or the tokenizer, refuses.
            return None
