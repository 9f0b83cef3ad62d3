"""Short runs without exports, and the means to break and to compare them."""

import shlex
from pathlib import Path

from safetensors.torch import load_file

from framework.hooks import Hook

# Eight rows make four steps.
SHORT = {
    "train.dataloader.global_batch_size": 2,
    "train.optimizer.lr": 1e-2,
    "train.export": False,
    "train.logging.tensorboard": False,
    "evaluation.at_start": False,
}


class At(Hook):
    """Calls `act` with the trainer in one stage, when `step` steps are done."""

    def __init__(self, stage, step, act):
        setattr(self, stage, lambda trainer: act(trainer) if trainer.step == step else None)


class Calls(Hook):
    """Keeps the stages of training in which it was called as its state."""

    PRIORITY = "HIGHEST"

    def __init__(self):
        self.calls = []

    def before_train_epoch(self, trainer):
        self.calls.append(f"before epoch {trainer.epoch}")

    def before_train_iter(self, trainer):
        self.calls.append(f"before step {trainer.iter}")

    def after_train_iter(self, trainer):
        self.calls.append(f"after step {trainer.iter}")

    def after_train_epoch(self, trainer):
        self.calls.append(f"after epoch {trainer.epoch}")

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state_dict):
        self.calls = state_dict["calls"]


def fail(trainer):
    raise ZeroDivisionError("it broke")


def saved_steps(work_dir):
    return sorted(int(path.name[5:]) for path in Path(work_dir).glob("checkpoints/step-*"))


def last_weights(work_dir):
    """The bytes of each weight in the newest checkpoint."""
    tensors = load_file(max(Path(work_dir).glob("checkpoints/step-*")) / "model.safetensors")
    return {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}


def advised_overrides(error):
    """The settings that an error's message says to add to the command."""
    words = shlex.split(str(error).partition("add: ")[2].partition("\n")[0])
    return dict(word.split("=") for word in words)
