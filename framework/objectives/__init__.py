"""A file for each objective."""
