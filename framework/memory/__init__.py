"""Estimates the memory that a run takes, and plans micro-batches and savings that fit the device."""
