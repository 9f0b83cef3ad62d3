"""Loads stock transformers models, runs them on micro-batches, and exports them. MODELS holds their sources."""

from framework.compat import add_released_names
from framework.core.config.schema import Lora
from framework.models.export.weights import export_model
from framework.models.forward.embedder import Embedder
from framework.models.forward.generation import Generator
from framework.models.forward.heads import Head, ModelOutput
from framework.models.forward.packed import PackedModel
from framework.models.forward.probe import build_scorer, choose_packing
from framework.models.forward.scorer import LabelScorer
from framework.models.loading.causal_source import CausalLMSource
from framework.models.loading.classifier_source import ClassifierSource
from framework.models.loading.embedding_source import EmbeddingSource
from framework.models.loading.fingerprint import Fingerprint, fingerprint
from framework.models.loading.reranker_source import RerankerSource
from framework.models.loading.source import MODELS, ModelSource, model_source
from framework.models.lora import base_model_of
from framework.models.reference_table import ReferenceTable

__all__ = [
    "MODELS",
    "CausalLMSource",
    "ClassifierSource",
    "Embedder",
    "EmbeddingSource",
    "Fingerprint",
    "Generator",
    "Head",
    "LabelScorer",
    "Lora",
    "ModelOutput",
    "ModelSource",
    "PackedModel",
    "ReferenceTable",
    "RerankerSource",
    "base_model_of",
    "build_scorer",
    "choose_packing",
    "export_model",
    "fingerprint",
    "model_source",
]

add_released_names(__name__)
