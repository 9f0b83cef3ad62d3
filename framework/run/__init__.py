"""A run on disk: its work folder, its identity, its checkpoints, and the upgrade of those that a release wrote."""
