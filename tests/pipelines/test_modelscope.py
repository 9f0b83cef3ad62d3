"""The real `modelscope.pipelines.pipeline` runs Espalier's exports."""

import numpy as np
import pytest

from framework import pipeline
from framework.pipelines import register_with_modelscope
from tests.support.runs import chats, user


@pytest.mark.slow
def test_modelscope_runs_each_task_on_an_export(make, embedding):
    from modelscope.pipelines import pipeline as modelscope_pipeline

    register_with_modelscope()
    talker = make("sft", chats(2), {"model.lora": {}})
    embedder = embedding([{"query": "the", "positive": "a"}, {"query": "is", "positive": "an"}])
    talker.train()
    embedder.train()
    for task, inputs, folder in (
        ("text-generation", "the", "output"),
        ("chat", {"messages": [user("the")]}, "output/adapter"),
    ):
        model = str(talker.folder.path / folder)
        assert modelscope_pipeline(task, model=model)(inputs, max_new_tokens=6) == pipeline(task, model)(
            inputs, max_new_tokens=6
        )
    inputs, model = {"source_sentence": ["the"], "sentences_to_compare": ["a", "is"]}, str(embedder.folder.output)
    np.testing.assert_equal(
        modelscope_pipeline("sentence-embedding", model=model)(inputs), pipeline(model=model)(inputs)
    )
