"""What the reward `math` prints when math-verify runs out of time."""

import pytest
from math_verify import parser
from math_verify.errors import TimeoutException

from framework.rl.rewards.built_in import MathAnswer


@pytest.mark.parametrize("text", ["so " + "9^" * 50_000, "so \x1b[2J\x07\r\n" * 9000, "so \u202e"], ids=range(3))
def test_a_text_that_times_out_is_quoted_briefly_and_escaped(text, monkeypatch, capsys, caplog):
    extract = parser.extract_target_from_pred

    def slow_for_completions(given, *others, **options):
        if given.startswith("so"):
            raise TimeoutException("Operation timed out!")
        return extract(given, *others, **options)

    monkeypatch.setattr(parser, "extract_target_from_pred", slow_for_completions)
    assert MathAnswer()([text, "4"], ["4", "4"]) == [0.0, 1.0]
    (line,) = capsys.readouterr().err.splitlines()
    assert (line.isprintable(), len(line) < 400, "Timeout during parsing: so " in line) == (True, True, True)
    assert not caplog.text
