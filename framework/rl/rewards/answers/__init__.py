"""Reads answers as models write them. A text comes from a model, so all work on it is linear or bounded."""
