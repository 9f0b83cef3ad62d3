"""Finds the pipeline for a task and a model, here or from inside ModelScope."""

import os
from typing import Any

from framework.core.config.schema import Hub
from framework.core.errors import UserError, suggest
from framework.models import EmbeddingSource
from framework.models.export.manifest import PIPELINE, read_manifest
from framework.models.loading.sentence_folder import MODULES_FILE
from framework.pipelines.base import PIPELINES, Pipeline

_WHERE = "model_revision", "hub", "trust_remote_code"


def pipeline(task: str | None = None, model: Any = None, pipeline_name: str = PIPELINE, **arguments: Any) -> Pipeline:
    """The pipeline for `task` on a folder, an adapter or a hub id. Without a task, the model's own."""
    if not isinstance(model, str | os.PathLike):
        raise UserError("model: name a folder or a hub id, as in pipeline(task, model=...).")
    task = task or task_of(os.fspath(model), **{key: arguments[key] for key in _WHERE if key in arguments})
    if task not in (tasks := [name for name, group in PIPELINES.modules.items() if group]):
        raise UserError(f"task: there is no pipeline for {task!r}. {suggest(task, tasks)}")
    return PIPELINES.require(pipeline_name, task, "pipeline_name")(model=model, **arguments)


def register_with_modelscope() -> None:
    """Let `modelscope.pipelines.pipeline(task, model=folder)` run our exports."""
    try:
        from modelscope.pipelines.builder import PIPELINES as THEIRS
    except ImportError as error:
        raise UserError(
            f'ModelScope\'s pipelines lack a package ({error}). Run: pip install "modelscope[framework]"'
        ) from None
    for task, group in PIPELINES.modules.items():
        for name, component in group.items():
            THEIRS.register_module(task, name, component, force=True)


def task_of(
    name: str,
    model_revision: str | None = None,
    hub: Hub = "auto",
    trust_remote_code: bool = False,
    prefers_chat: bool = False,
) -> str:
    """An export's own task, or else the one that suits the model. With `prefers_chat`, that is chat if it can be."""
    source = EmbeddingSource(name, revision=model_revision, hub=hub, trust_remote_code=trust_remote_code)
    with source.loading():
        task = read_manifest(source.own_file).get("task")
        if task is None:
            embeds = source.find_file(MODULES_FILE) or not (trust_remote_code or source.is_decoder)
            task = "sentence-embedding" if embeds else "text-generation"
    return "chat" if prefers_chat and task == "text-generation" and source.load_tokenizer().chat_template else task
