"""Rows with images, in each peer's form, get the tokens and the pixels that the stock processor gives."""

import base64
import functools
import http.server
import io
import json
import os
import shutil
import threading
from pathlib import Path

import datasets
import numpy as np
import openpyxl
import pytest
from PIL import Image

from framework.core import DataError
from framework.data.tokens.tokenizing import SourceTokenizer
from tests.support import families, seeing
from tests.support.runs import assistant, user, write_jsonl

CAT, DOG = seeing.picture(0), seeing.picture(2)
QUESTION = "Is <image> like <image>?"
ANSWER = assistant("no")


def as_bytes(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def as_base64(image):
    return base64.b64encode(as_bytes(image)).decode()


def as_url(image):
    return f"data:image/png;base64,{as_base64(image)}"


def with_parts(first, second, text=lambda words: {"type": "text", "text": words}):
    return [user([text("Is "), first, text(" like "), second, text("?")]), ANSWER]


@pytest.fixture(autouse=True)
def _photos(_isolated):
    Path("set/photos").mkdir(parents=True)
    CAT.save("set/photos/cat.png")
    DOG.save("set/photos/狗 1.png")


PATHS = ["photos/cat.png", "photos/狗 1.png"]
PLAIN = {"messages": [user(QUESTION), ANSWER], "images": PATHS}
FORMS = {
    "ms-swift": PLAIN,
    "ShareGPT": {
        "conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": "no"}],
        "images": PATHS,
    },
    "Alpaca": {"instruction": QUESTION, "input": "", "output": "no", "images": PATHS},
    "TRL": {"messages": with_parts(*[{"type": "image", "text": None}] * 2), "images": PATHS},
    "transformers": {"messages": with_parts({"type": "image", "path": PATHS[0]}, {"type": "image", "image": PATHS[1]})},
    "OpenAI": {
        "messages": with_parts(
            *({"type": "image_url", "image_url": {"url": as_url(one), "detail": "low"}} for one in (CAT, DOG))
        )
    },
    "Responses": {"messages": with_parts(*({"type": "input_image", "image_url": as_url(one)} for one in (CAT, DOG)))},
    "Anthropic": {
        "messages": with_parts(
            *({"type": "image", "source": {"type": "base64", "data": as_base64(one)}} for one in (CAT, DOG))
        )
    },
    "Gemini": {
        "messages": with_parts(
            *({"inlineData": {"mimeType": "image/png", "data": as_base64(one)}} for one in (CAT, DOG)),
            lambda words: {"text": words},
        )
    },
    "indices": {"messages": with_parts(*({"type": "image", "index": n} for n in (1, 0))), "images": PATHS[::-1]},
    "one index": {"messages": with_parts(*[{"type": "image", "index": 0}] * 2), "images": PATHS},
    "described": {**PLAIN, "file_name": "cat.png"},
    "URL-safe base64": {**PLAIN, "images": [base64.urlsafe_b64encode(as_bytes(one)).decode() for one in (CAT, DOG)]},
    "mixed": {
        "messages": [
            user([{"type": "text", "text": "Is <image> like "}, {"type": "image", "url": as_url(DOG)}, "?"]),
            ANSWER,
        ],
        "image": PATHS[0],
    },
    "base64": {**PLAIN, "images": [as_base64(CAT), as_url(DOG)]},
    "cell": {**PLAIN, "images": json.dumps(PATHS)},
}


def assert_row_is(example, messages, images, family="idefics3"):
    (sequence,) = example.answers[0]
    assert (
        sequence.input_ids.tolist()
        == seeing.inputs(seeing.processor(family), messages, images)["input_ids"][0].tolist()
    )
    assert [image.picture.open().tobytes() for image in sequence.images] == [image.tobytes() for image in images]


def test_each_form_gives_the_same_row(make):
    examples = make("sft", write_jsonl("set/rows.jsonl", FORMS.values())).data.train.examples
    assert len(examples) == len(FORMS)
    for example in examples:
        assert_row_is(example, PLAIN["messages"], [CAT, DOG])


def test_images_without_marks_come_before_the_first_question(make):
    system = {"role": "system", "content": "Look."}
    rows = [
        {"messages": [system, user("Same?"), ANSWER], "images": [CAT, as_bytes(DOG)]},
        {"messages": [system, {**user("Same?"), "images": [as_base64(CAT), as_base64(DOG)]}, ANSWER]},
        {"system": "Look.", "prompt": "Same?", "completion": "no", "images": (Path("set", PATHS[0]), DOG)},
    ]
    for example in make("sft", rows).data.train.examples:
        assert_row_is(example, [system, user("<image><image>Same?"), ANSWER], [CAT, DOG])


@pytest.mark.parametrize("kind", ["parquet", "memory"])
def test_a_data_set_holds_its_images(kind, make):
    rows = datasets.Dataset.from_list(
        [{**PLAIN, "images": [CAT, DOG]}, {"messages": [user("a"), ANSWER], "images": []}]
    )
    rows.to_parquet("rows.parquet")
    for _ in range(2):  # The second time, the images come from the token cache.
        first, second = make("sft", "rows.parquet" if kind == "parquet" else rows).data.train.examples
        assert_row_is(first, PLAIN["messages"], [CAT, DOG])
        assert not second.images


def test_the_rejected_answer_may_have_images_of_its_own(make):
    row = {
        "messages": [user("<image>?"), ANSWER],
        "rejected_response": "yes",
        "images": [CAT],
        "rejected_images": [DOG],
    }
    (example,) = make("dpo", [row]).data.train.examples
    assert [answer[0].images[0].picture.size for answer in example.answers] == [CAT.size, DOG.size]


def test_the_processors_own_template_renders_rows_with_images(make, seer):
    folder = shutil.copytree(seer(), "two_templates")
    Path(folder, "chat_template.json").write_text(
        json.dumps({"chat_template": seeing.tokenizer("idefics3").chat_template})
    )
    Path(folder, "chat_template.jinja").write_text(seeing.tiny.CHATML)
    (example,) = make("sft", [{**PLAIN, "images": [CAT, DOG]}], {"model.name_or_path": folder}).data.train.examples
    assert_row_is(example, PLAIN["messages"], [CAT, DOG])
    with pytest.raises(DataError, match="the chat template"):
        make("sft", [{**PLAIN, "images": [CAT, DOG]}], {"preprocessor.chat_template": "chatml"})


def test_a_placeholder_that_is_typed_in_an_answer_stays_text(make):
    (example,) = make(
        "sft", [{"messages": [user("<image>SVG?"), assistant("<image> it is")], "images": [CAT]}]
    ).data.train.examples
    (sequence,) = example.sequences
    labels = sequence.input_ids[sequence.trained].tolist()
    assert families.IMAGE not in labels
    assert seeing.tokenizer("idefics3").decode(labels).startswith("<image> it is")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": PATHS[:1]}, "it lists 1 image, and its messages mark 2 places"),
        ({"images": []}, "it lists 0 images, and its messages mark 2 places"),
        ({"images": [PATHS[0], "photos/cow.png"]}, r"the image 'photos/cow\.png' does not exist"),
        ({"images": [PATHS[0], "rows.jsonl"]}, r"the image 'rows\.jsonl' is not in a format"),
        ({"images": [PATHS[0], "photos"]}, "is not a file"),
        ({"images": [PATHS[0], None]}, "image 2 is null"),
        ({"images": [PATHS[0], as_url(DOG)[:-400]]}, "image 2 is damaged"),
        ({"videos": ["a.mp4"]}, "field 'videos' holds video"),
        ({"audio": "a.wav"}, "field 'audio' holds audio"),
        ({"messages": [user([{"type": "input_audio", "input_audio": {}}]), ANSWER]}, "of type 'input_audio'"),
        ({"messages": [user("<image>"), assistant([{"type": "image"}])]}, "a model writes only text"),
        ({"messages": [user("Draw"), assistant("<image><image>")]}, "its only <image> is in an answer"),
        ({"messages": [{**user("a"), "image": PATHS[0]}, ANSWER]}, "Call it 'images'"),
        ({"image_3": PATHS[0]}, "field 'image_3' holds an image that the model would not see"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_before_training(change, message, make):
    with pytest.raises(DataError, match=rf"rows\.jsonl, line 2: .*{message}"):
        make("sft", write_jsonl("set/rows.jsonl", [PLAIN, PLAIN | change]))


def test_an_image_in_a_column_that_is_not_read_is_refused(make, saved):
    row = {"prompt": "What is it?", "completion": "a cat"}
    forms = "set/photos/cat.png", "https://example.com/a?w=1", [CAT], {"bytes": as_bytes(CAT)}, {"img": as_url(CAT)}
    with pytest.raises(DataError, match=r"(?s)has 5 rows.*field 'photo' holds an image.*dataset\.columns\.images"):
        make("sft", [{**row, "photo": form} for form in forms])
    rows = [{**row, "photo": forms[0]}]
    assert make("sft", rows, {"dataset.columns.images": "photo"}).data.train.examples[0].images
    for options in ({"dataset.ignore_fields": ["photo"]}, {"model.name_or_path": saved()}):
        assert not make("sft", rows, options).data.train.examples[0].images


def test_a_generator_may_refill_one_image_and_one_row(make):
    def rows():
        row = {"messages": [user("<image>"), ANSWER], "image": Image.new("RGB", CAT.size)}
        for colour in ("red", "blue"):
            row["image"].paste(colour, (0, 0, *CAT.size))
            row["messages"][0]["content"] = f"<image>{colour}"
            yield row

    for example, colour in zip(make("sft", rows()).data.train.examples, ("red", "blue"), strict=True):
        assert_row_is(example, [user(f"<image>{colour}"), ANSWER], [Image.new("RGB", CAT.size, colour)])


def test_images_that_cannot_be_used_as_given_name_their_rows(make):
    with Image.open("set/photos/cat.png") as closed:
        pass
    rendered = "<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|>What?<|im_end|>\n<|im_start|>assistant\n"
    given = [("a", np.array(CAT)), ("a", closed), (rendered, CAT)]
    with pytest.raises(DataError, match=r"(?s)row 1: .*ndarray.*row 2: .*closed.*row 3: .*own <\|image_pad"):
        make("sft", [{"prompt": text, "completion": "no", "image": image} for text, image in given], family="qwen3_vl")
    with pytest.raises(DataError, match=r"row 1: .*8 x 8 pixels is too small"):
        make("sft", [{"prompt": "a", "completion": "no", "image": CAT.resize((8, 8))}], family="mistral3")


def test_the_questions_about_one_image_are_held_out_together(make):
    """Each row also has an image of its own, and one that all rows show."""
    own = (Image.new("RGB", CAT.size, (shade, 0, 0)) for shade in range(20))
    pages = [seeing.picture(number) for number in range(1, 6)]
    rows = [{"prompt": text, "completion": "no", "images": [CAT, page, next(own)]} for page in pages for text in "abcd"]
    data = make("sft", rows, {"dataset.val_ratio": 0.2}).data
    trained, held_out = ({one.images[1] for one in side.examples} for side in (data.train, data.val[""]))
    assert (len(trained), len(held_out)) == (4, 1)


def test_a_template_that_mentions_the_images_leaves_them_in_the_row(make):
    row = {"q": "What?", "completion": "no"}
    options = {"dataset.templates.prompt": "{% if image %}Look: <image>{% endif %}{{q}}"}
    (example,) = make("sft", [{**row, "image": "set/photos/cat.png"}], options).data.train.examples
    assert_row_is(example, [user("Look: <image>What?"), ANSWER], [CAT])
    with pytest.raises(DataError, match="field 'scan' holds an image"):
        make("sft", [{**row, "scan": "a.png"}], {"dataset.templates.prompt": "{% if scan %}Look.{% endif %}{{q}}"})


def test_pictures_placed_in_a_sheet_are_refused(make):
    book = openpyxl.Workbook()
    for cells in (["image", "prompt", "completion"], [None, "Total?", "12"]):
        book.active.append(cells)
    book.active.add_image(openpyxl.drawing.image.Image("set/photos/cat.png"), "A2")
    book.save("rows.xlsx")
    with pytest.raises(DataError, match="pictures placed in a sheet, which are not read"):
        make("sft", "rows.xlsx")


def test_a_bad_row_does_not_repeat_the_secrets_of_its_url(make):
    rows = [PLAIN, {"prompt": "a", "completion": "b", "image": "http://me:hunter2@127.0.0.1:9/a.png?sig=opensesame"}]
    (dropped,) = make("sft", write_jsonl("set/rows.jsonl", rows), {"dataset.on_bad_row": "skip"}).data.train.dropped
    assert "the image 'http://127.0.0.1:9/a.png' is a URL" in dropped.reason


def test_rows_that_have_lost_their_images_are_refused(make):
    lost = {"messages": PLAIN["messages"]}
    text = {"messages": [user("Hello"), ANSWER]}
    for rows in ([lost, lost], [PLAIN, PLAIN, lost]):
        with pytest.raises(DataError, match="the row marks the place of an image, and has none"):
            make("sft", write_jsonl("set/rows.jsonl", rows))
    assert len(make("sft", [text, text, lost]).data.train.examples) == 3
    (example,) = make(
        "sft", write_jsonl("set/rows.jsonl", [lost | {"photo": PATHS}]), {"dataset.columns.images": "photo"}
    ).data.train.examples
    assert_row_is(example, PLAIN["messages"], [CAT, DOG])


def test_a_url_is_fetched_only_when_asked(make):
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory="set")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{PATHS[0]}"
        rows = write_jsonl("set/rows.jsonl", [{**PLAIN, "images": [url, PATHS[1]]}])
        with pytest.raises(DataError, match=r"is a URL, which is not fetched.*dataset\.fetch_images"):
            make("sft", rows)
        assert not requests
        assert_row_is(
            make("sft", rows, {"dataset.fetch_images": True}).data.train.examples[0], PLAIN["messages"], [CAT, DOG]
        )
        server.shutdown()


def test_the_token_cache_follows_the_images_content(make):
    rows = write_jsonl("set/rows.jsonl", [PLAIN])
    path = Path("set", PATHS[0])
    path.rename("aside.png")
    with pytest.raises(DataError, match="does not exist"):
        make("sft", rows)
    Path("aside.png").rename(path)
    first = make("sft", rows).data.train
    shutil.copytree("set", "moved")
    assert make("sft", "moved/rows.jsonl").data.train.fingerprint() == first.fingerprint()

    before = path.stat()
    other = seeing.picture(1)
    other.save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    with pytest.raises(DataError, match="has changed since its row was read"):
        first.examples[0].images[0].picture.open()
    assert_row_is(make("sft", rows).data.train.examples[0], PLAIN["messages"], [other, DOG])
    assert_row_is(
        make("sft", rows, {"dataset.image_folder": "moved"}).data.train.examples[0], PLAIN["messages"], [CAT, DOG]
    )


@pytest.mark.parametrize("overflow", ["truncate", "truncate_prompt", "truncate_start", "truncate_both"])
def test_no_limit_cuts_an_image_or_takes_one_from_its_answer(overflow, make):
    row = {
        "messages": [user("the list " * 6 + "<image>"), assistant("a plan"), user("<image>" + "north " * 6), ANSWER],
        "images": [CAT, DOG],
    }
    trainer = make("sft", [row], family="qwen3_vl")
    (whole,) = trainer.data.train.examples
    fitted = [
        SourceTokenizer(None, trainer.data.encoder, limit, overflow)._fit(whole) for limit in range(4, whole.length)
    ]
    kept = [examples[0] for examples in fitted if isinstance(examples, list)]
    assert kept
    for example in kept:
        (sequence,) = example.sequences
        assert (sequence.input_ids == families.IMAGE).sum() == sum(one.form.placeholders for one in sequence.images)
        labels = trainer.tokenizer.decode(sequence.input_ids[sequence.trained])
        assert sequence.images == whole.images[: 2 if "\nn" in labels or labels.startswith("n") else 1]
