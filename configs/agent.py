"""The environment of `agent.json`: the model follows a parcel from depot to depot."""

import re

from framework import ENVIRONMENTS

QUESTION = "Which city is it in now?"


@ENVIRONMENTS.register_module(module_name="parcel-trail")
class ParcelTrail:
    """Each reply visits a city's depot. The parcel's route has three cities, and the prompt names only two."""

    def reset(self, route: list[str], notes: list[str], **row: object) -> str:
        self.route = route
        self.notes = dict(zip(route, notes, strict=False))
        self.visits: list[str] = []
        return f" {QUESTION}"

    def step(self, message: str) -> str | None:
        """Answer the first visit with that depot's note. The second ends the episode, as does a city without one."""
        city = re.sub(r"\W", "", message).capitalize()
        self.visits.append(city)
        if len(self.visits) == 2 or city not in self.notes:
            return None
        return f"{self.notes[city]} {QUESTION}"

    def get_reward(self) -> float:
        """Give a quarter for the right first visit, and 1 for finding the parcel."""
        if self.visits == self.route[1:]:
            return 1.0
        return 0.25 if self.visits[:1] == self.route[1:2] else 0.0
