"""Measures Espalier side by side with its peers."""
