"""The parts of `sweep_models.py`: shrinking a config, one type's trial, and the table of results."""
