"""A plug-in with an environment whose rewards need no skill, so that a random model has advantages."""

import random
import time

from framework import ENVIRONMENTS, REWARDS


@ENVIRONMENTS.register_module(module_name="dice", force=True)
class Dice:
    def reset(self, **row):
        self.thrown = random.randint(0, 9)
        return f" {self.thrown}"

    def get_reward(self):
        time.sleep(random.random() / 1000)  # It so runs on a thread.
        return random.random()


@REWARDS.register_module(force=True)
def thrown(environments, completion_ids):
    return [dice.thrown * (ids[0] % 2) for dice, ids in zip(environments, completion_ids, strict=True)]
