"""Builds the pipeline for a task and a model, directly or through ModelScope."""

import os
from typing import Any

from framework.core import UserError, suggest
from framework.core.hub import Hub
from framework.models import ClassifierSource, EmbeddingSource
from framework.models.loading.sentence_folder import MODULES_FILE
from framework.models.manifest import PIPELINE, read_manifest
from framework.models.towers import is_multimodal
from framework.pipelines.base import PIPELINES, Pipeline

_SOURCE_ARGUMENTS = "model_revision", "hub", "trust_remote_code"


def pipeline(
    task: str | None = None,
    model: str | os.PathLike[str] | None = None,
    pipeline_name: str = PIPELINE,
    **arguments: Any,
) -> Pipeline:
    """Load a model for inference.

    Args:
        task: `text-generation`, `chat`, `text-classification`, `sentence-embedding`, `text-ranking` or `reward`. By
            default, the model's own.
        model: A model's folder, an adapter's folder or a hub id.
        pipeline_name: The name of the pipeline in the task's group of `PIPELINES`.
        **arguments: The other arguments of `Pipeline`, such as `device`, and default options for its calls.

    Returns:
        The pipeline, which is called with one input or with a list of them.
    """
    if not isinstance(model, str | os.PathLike):
        raise UserError("model: name a folder or a hub id, as in pipeline(task, model=...).")
    if not task:
        task = detect_task(os.fspath(model), **{key: arguments[key] for key in _SOURCE_ARGUMENTS if key in arguments})
    tasks = [name for name, group in PIPELINES.modules.items() if group]
    if task not in tasks:
        raise UserError(f"task: there is no pipeline for {task!r}. {suggest(task, tasks)}")
    return PIPELINES.require(pipeline_name, task, "pipeline_name")(model=model, **arguments)


def register_with_modelscope() -> None:
    """Register the pipelines with ModelScope, so that its `pipeline(task, model=folder)` runs Espalier's exports."""
    try:
        from modelscope.pipelines.builder import PIPELINES as MODELSCOPE_PIPELINES
    except ImportError as error:
        raise UserError(
            f'ModelScope\'s pipelines lack a package ({error}). Run: pip install "modelscope[framework]"'
        ) from None
    for task, group in PIPELINES.modules.items():
        for name, component in group.items():
            MODELSCOPE_PIPELINES.register_module(task, name, component, force=True)


def detect_task(
    name: str,
    model_revision: str | None = None,
    hub: Hub = "auto",
    trust_remote_code: bool = False,
    prefers_chat: bool = False,
) -> str:
    """Return the task that an export was trained for, or else the one that suits the model `name`.

    With `prefers_chat`, a language model that has a chat template gets `chat` in place of `text-generation`.
    """
    source = EmbeddingSource(name, revision=model_revision, hub=hub, trust_remote_code=trust_remote_code)
    with source.files.loading():
        task = read_manifest(source.files.own_file).get("task")
        classifier = ClassifierSource(name, model_revision, hub, trust_remote_code)
        if task is None and classifier.has_trained_head:
            task = "reward" if classifier.is_decoder else "text-ranking"
            if classifier.config.num_labels > 1:
                task = "text-classification"
        if task is None:
            embeds = source.files.find_file(MODULES_FILE) or not (
                trust_remote_code or source.is_decoder or is_multimodal(source.config)
            )
            task = "sentence-embedding" if embeds else "text-generation"
    if prefers_chat and task == "text-generation" and source.load_tokenizer().chat_template:
        return "chat"
    return task
