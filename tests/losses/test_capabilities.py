"""The framework takes a shortcut on a loss only where the methods in use declare that it may."""

import pytest

from framework.core.capabilities import Capability, has_capability
from framework.losses import LOSSES, CrossEntropy, LikelihoodLoss, Sigmoid, build_loss


class Unchanged(CrossEntropy):
    pass


class SquaredPerToken(CrossEntropy):
    def per_token(self, logps):
        return logps.square()


class OverriddenCall(CrossEntropy):
    def __call__(self, scores, totals):
        return super().__call__(scores, totals)


@pytest.mark.parametrize(
    ("loss_class", "expected"),
    [
        (CrossEntropy, True),
        (Unchanged, True),
        (SquaredPerToken, False),
        (OverriddenCall, False),
        (LikelihoodLoss, False),
        (Sigmoid, False),
    ],
)
def test_which_losses_are_a_sum_of_outputs(loss_class, expected):
    assert loss_class().is_sum_of_outputs is expected


def test_a_function_set_on_the_instance_gets_the_general_path():
    loss = CrossEntropy()
    loss.per_token = lambda logps: logps.square()
    assert not loss.is_sum_of_outputs


@pytest.mark.parametrize("loss_type", [*LOSSES.modules["default"], ["sigmoid", "sft"]], ids=str)
def test_a_built_in_loss_declares_that_its_metrics_are_known(loss_type):
    assert has_capability(build_loss({"type": loss_type}).__call__, Capability.KNOWN_METRICS)


def test_an_overridden_call_has_unknown_metrics():
    assert not has_capability(OverriddenCall().__call__, Capability.KNOWN_METRICS)
