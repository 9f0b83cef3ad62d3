"""Runs the real TRL, ms-swift and LLaMA-Factory on the CPU, for `tools/real_peers.py`."""
