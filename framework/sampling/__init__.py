"""`espalier sample`: answers rows as online RL would, scores the answers, and trains nothing."""
