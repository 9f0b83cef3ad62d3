"""A real vLLM server on the CPU, for tests. `tools/real_vllm.py` is its command."""
