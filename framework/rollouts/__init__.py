"""Samples completions for online training, over several turns if there are tools, in process or on a server."""

from framework.rollouts.episodes import Episode, EpisodeRunner
from framework.rollouts.tools import TOOLS, Toolbox

__all__ = ["TOOLS", "Episode", "EpisodeRunner", "Toolbox"]
