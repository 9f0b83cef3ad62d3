"""Measures Espalier side by side with its peers: TRL, sentence-transformers, Liger Kernel and plain transformers.

A *variant* is one named setup that does the benchmark's work, such as `espalier` or `trl-one-batch`. The entry point
is `runner.run_benchmark`. This file imports nothing, so that `espalier benchmark --help` does not wait for torch.
"""
