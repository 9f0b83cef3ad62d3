"""The config: reading it, its schema, and checking it. Nothing here imports torch."""

from framework.config.mapping import Config, ConfigDict, parse_overrides

__all__ = ["Config", "ConfigDict", "parse_overrides"]
