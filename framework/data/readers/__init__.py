"""Reads files, hub data sets and Python objects into rows of named fields."""
