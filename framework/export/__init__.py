"""Turns trained weights into a checked model folder, and sends that to a hub."""
