"""What a user's layout returns or raises is checked, and reported with the row and the layout."""

import pytest

from framework.core import DataError
from framework.data import LAYOUTS, Dialogue, Document, Layout, RowError, RowParser, Texts, read_messages, read_text


def dialogue(answer="yes", **options):
    return Dialogue([{"role": "user", "content": "well?"}, {"role": "assistant", "content": answer}], **options)


@pytest.fixture
def register(monkeypatch):
    def add(group, reader):
        class Mine(Layout):
            fields = ("mine",)

            def read(self, row):
                return reader(row["mine"])

        monkeypatch.setitem(LAYOUTS.modules[group], "mine", Mine)

    return add


@pytest.mark.parametrize(
    ("group", "result", "message"),
    [
        ("dpo", [dialogue()], "a list of 1. It should return two answers: the chosen, then the rejected"),
        ("dpo", [dialogue()] * 3, "a list of 3"),
        ("dpo", [dialogue(), dialogue(4)], "a message whose 'content' is a number"),
        ("sft", None, "None. It should return a list"),
        ("sft", [], "It should return a list"),
        ("sft", dialogue(), "It should return a list"),
        ("sft", [Document(None)], "a Document of null"),
        ("sft", [Dialogue(["hello"])], "does not hold a list of messages"),
        ("sft", [Dialogue([{"content": "hello"}])], "'role' is null"),
        ("kto", [dialogue()], "an answer without a label"),
        ("embedding", [Texts(["a", "b"])], "It should return one Texts"),
        ("embedding", Texts(["a", 1]), "with a list of strings"),
    ],
)
def test_a_wrong_result_names_the_layout(group, result, message, register):
    register(group, lambda value: result)
    with pytest.raises(RowError, match=f"^the layout Mine returned .*{message}"):
        RowParser(group)({"mine": 1})


def test_the_readers_convert_a_number(register):
    register("kto", lambda value: [dialogue(read_text(value, "mine"), desirable=False)])
    assert RowParser("kto")({"mine": 4})[0].messages[1:] == read_messages("4", "mine", "assistant")


def test_an_exception_names_the_row_the_layout_and_its_line(register, make, no_weights):
    register("dpo", lambda value: [dialogue(value["good"]), dialogue(value["bad"])])
    message = r"row 2: the layout Mine raised KeyError \('bad'\) at .*test_plugin_layouts\.py, line \d+"
    with pytest.raises(DataError, match=message):
        make("dpo", [{"mine": {"good": "yes", "bad": "no"}}, {"mine": {"good": "yes"}}])


def test_an_sft_row_with_more_answers_than_the_others_is_named(register, make, no_weights):
    register("sft", lambda count: [dialogue()] * count)
    with pytest.raises(DataError, match="row 2: its layout returned 2 answers"):
        make("sft", [{"mine": 1}, {"mine": 2}]).train()
