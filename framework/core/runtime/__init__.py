"""Devices, precision, processes and host memory."""
