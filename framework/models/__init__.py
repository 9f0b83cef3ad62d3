"""MODELS: load, add LoRA, score labels, keep reference scores, export."""

from framework.models.export import export_model
from framework.models.fingerprint import Fingerprint, fingerprint
from framework.models.generation import Generator
from framework.models.lora import Lora
from framework.models.probe import build_scorer
from framework.models.reference import ReferenceTable
from framework.models.scorer import LabelScorer
from framework.models.source import MODELS, CausalLMSource, LoadedSource

__all__ = [
    "MODELS",
    "CausalLMSource",
    "Fingerprint",
    "Generator",
    "LabelScorer",
    "LoadedSource",
    "Lora",
    "ReferenceTable",
    "build_scorer",
    "export_model",
    "fingerprint",
]
