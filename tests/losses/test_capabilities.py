"""The framework takes a shortcut on a loss only where the methods in use declare that it may."""

import pytest

from framework.losses import CrossEntropy, LikelihoodLoss, Sigmoid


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
