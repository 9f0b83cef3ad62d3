"""`dataset.templates`, and leaving out duplicates and copies of validation rows."""

from pathlib import Path

import pytest

from framework.core import UserError
from framework.data.layouts.templates import FieldTemplates
from tests.support.runs import chats

pytestmark = pytest.mark.usefixtures("no_weights")


def tokens(data):
    return [sequence.input_ids.tolist() for row in data.examples for sequence in row.sequences]


def test_a_template_gives_the_tokens_of_the_written_row(make):
    Path("rows.csv").write_text('Source Text,price,hint\n"a {{ price }} <b>",1.10,\nb,2,soon\n')
    templates = {
        "prompt": "Cost of {{ source_text }}{% if hint %} ({{ hint }}){% endif %}?",
        "completion": "${{ price }}",
    }
    written = [
        {"prompt": "Cost of a {{ price }} <b>?", "completion": "$1.10"},
        {"prompt": "Cost of b (soon)?", "completion": "$2"},
    ]
    assert tokens(make("sft", "rows.csv", {"dataset.templates": templates}).data.train) == tokens(
        make("sft", written).data.train
    )


@pytest.mark.parametrize(
    ("templates", "message"),
    [
        ({"prompt": "Say {word}"}, r"write \{\{ word \}\}"),
        ({"prompt": "{{ word }} {word}"}, r"write \{\{ word \}\}"),
        ({"prompt": "Say {{ wort }}"}, "'wort' is undefined"),
        ({"prompt": "Say {{ gap }}"}, "a column that is null"),
        ({"prompt": "Say {{ gap|trim }}"}, "a column that is null"),
        ({"prompt": "{{ word ~ gap }}"}, "a column that is null"),
        ({"prompt": "{{ word.title }}"}, "a method"),
        ({"prompt": "Say {{ word"}, "no Jinja template"),
        ({"promt": "Say {{ word }}"}, "Did you mean 'prompt'"),
        ({"prompt": "{{ word.__class__.__mro__ }}"}, "unsafe"),
    ],
)
def test_a_template_that_would_write_the_wrong_text_is_refused(templates, message, make):
    with pytest.raises(UserError, match=message):
        make("sft", [{"word": "an", "gap": None, "completion": "an"}], {"dataset.templates": templates})


@pytest.mark.parametrize(
    ("template", "value", "written"),
    [
        ("{{ x.items }}", {"items": ["a"]}, '["a"]'),
        ("{% for one in x %}<{{ one }}>{% endfor %} {{ x[1] }} {{ x }}", "['u','v']", "<u><v> v ['u','v']"),
        ("{% if x %}yes{% else %}no{% endif %} {{ x }}", "False", "no False"),
        ("{{ x|default('-') }} {{ x is none }} {{ x == none }}", None, "- true true"),
        ("{{ x == 1 }} {{ x == '1' }} {{ x + 10 }} {{ x < 10 }} {{ ['a', 'b'][x] }}", "1", "true true 11 true b"),
        ("{{ x > 1 }} {{ x ~ '' }} {{ x }}", "1.10", "true 1.10 1.10"),
        (
            "{{ x.strip() }} {{ x|length }} {{ x[:3] }} {{ x|tojson }} {{ 2 * x }} {{ 'v' + x }}",
            "1.50",
            '1.50 4 1.5 "1.50" 3.0 v1.50',
        ),
        ("{{ x == true }} {{ x }}", "TRUE", "true TRUE"),
        ("{{ x }}", "007", "007"),
        ("{{ x|tojson }}", {"b": "it's <Zoë>", "a": 1}, """{"b": "it's <Zoë>", "a": 1}"""),
        ("{% if x.y %}{{ x.y }}{% endif %}.", {"y": None}, "."),
    ],
)
def test_a_cell_acts_as_its_json_would(template, value, written):
    assert FieldTemplates({"prompt": template}).written({"x": value}) == {"prompt": written}


def test_a_column_may_have_a_name_of_jinjas():
    assert FieldTemplates({"prompt": "{{ range }}"}).written({"range": "far"}) == {"prompt": "far"}


def test_duplicates_and_copies_of_validation_rows_are_left_out_on_request(make):
    rows = chats(5)
    options = {"dataset.drop_duplicates": True, "dataset.drop_leaks": True}
    data = make("sft", [*rows[:4], rows[0]], options, eval_dataset=[rows[3], rows[4], rows[4]]).data
    expected = make("sft", rows[:3], eval_dataset=rows[3:]).data
    assert (tokens(data.train), tokens(data.val[""])) == (tokens(expected.train), tokens(expected.val[""]))
    assert dict(data.counts.train.left_out) == {"duplicate": 1, "in_validation": 1}
