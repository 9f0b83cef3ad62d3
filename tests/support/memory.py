from framework.benchmark.tensor_memory import PeakMemory

__all__ = ["PeakMemory"]
