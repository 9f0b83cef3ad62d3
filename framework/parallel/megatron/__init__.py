"""Tensor, sequence, pipeline and context parallelism over stock transformers layers, on megatron-core's groups."""
