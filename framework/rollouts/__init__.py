"""Samples completions for online training, over several turns if there are tools, in process or on a server."""

from framework.rollouts.episodes import EVALUATION_STEP, Episode, EpisodeRunner
from framework.rollouts.tools import TOOLS, Toolbox

__all__ = ["EVALUATION_STEP", "TOOLS", "Episode", "EpisodeRunner", "Toolbox"]
