"""Keeps the module paths of earlier releases importable. An old path gives the very module that it has moved to."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGE = "framework."
MOVED_MODULES = {
    "core.checker": "core.config.checker",
    "core.device": "core.runtime.device",
    "core.dialect": "core.config.modelscope_keys",
    "core.distributed": "core.runtime.distributed",
    "core.entries": "core.config.data_entries",
    "core.form": "core.config.sections",
    "core.heap": "core.runtime.host_memory",
    "core.plugins": "core.config.plugins",
    "core.schema": "core.config.schema",
    "core.speeds": "core.runtime.peak_flops",
    "data.cache": "data.tokens.cache",
    "data.dialogue": "data.layouts.dialogue",
    "data.encoder": "data.tokens.encoder",
    "data.json_rows": "data.readers.json_rows",
    "data.parser": "data.layouts.parser",
    "data.reader": "data.readers.files",
    "data.row": "data.readers.row",
    "data.segmenter": "data.tokens.segmenter",
    "data.sources": "data.readers.sources",
    "data.store": "data.tokens.store",
    "data.table": "data.readers.table",
    "data.template": "data.tokens.template",
    "data.text_layouts": "data.layouts.text_layouts",
    "data.texts": "data.tokens.text_encoder",
    "data.thinking": "data.tokens.thinking",
    "data.tokenizing": "data.tokens.tokenizing",
    "data.unpaired": "objectives.kto",
    "data.vocabulary": "data.tokens.vocabulary",
    "models.attention": "models.forward.attention",
    "models.compile": "models.forward.compile",
    "models.embedder": "models.forward.embedder",
    "models.embedding_source": "models.loading.embedding_source",
    "models.fingerprint": "models.loading.fingerprint",
    "models.generation": "models.forward.generation",
    "models.gpt3": "models.loading.gpt3",
    "models.head": "models.forward.heads.labels",
    "models.manifest": "models.export.manifest",
    "models.mapped": "models.loading.mapped",
    "models.packed": "models.forward.packed",
    "models.probe": "models.forward.probe",
    "models.recast": "models.forward.recast",
    "models.recompute": "models.forward.activation_checkpointing",
    "models.reference": "models.reference_table",
    "models.scorer": "models.forward.scorer",
    "models.sentence_folder": "models.loading.sentence_folder",
    "models.size": "models.loading.size",
    "models.source": "models.loading.source",
    "ops.choice": "ops.kernel_choice",
    "trainers.assembly": "trainers.trainer",
    "trainers.base": "trainers.trainer",
    "trainers.evaluation": "trainers.trainer",
    "trainers.output": "trainers.trainer",
    "trainers.step": "trainers.trainer",
    "trainers.budget": "engine.budget",
    "trainers.dpo": "trainers.named",
    "trainers.embedding": "trainers.named",
    "trainers.gpt3": "trainers.named",
    "trainers.inputs": "data.run_data",
    "trainers.kto": "trainers.named",
    "trainers.loop": "trainers.trainer",
    "trainers.memory": "engine.memory",
    "trainers.objective": "compat.objective",
    "trainers.parallel_section": "parallel.section",
    "trainers.reference": "engine.reference",
    "trainers.sft": "trainers.named",
}


class MovedModuleFinder(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_moved = fullname.startswith(_PACKAGE) and fullname.removeprefix(_PACKAGE) in MOVED_MODULES
        return ModuleSpec(fullname, self) if is_moved else None

    def exec_module(self, module: ModuleType) -> None:
        register_old_path(module.__name__)  # The import system returns whatever `sys.modules` holds after this.


def register_old_path(old_path: str) -> None:
    sys.modules[old_path] = import_module(_PACKAGE + MOVED_MODULES[old_path.removeprefix(_PACKAGE)])
