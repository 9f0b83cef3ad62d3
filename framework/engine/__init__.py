"""The training step, the memory plan and the reference scores."""
