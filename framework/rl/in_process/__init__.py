"""vLLM in the training processes: each rank has an engine on its own card, which sleeps while a step trains."""
