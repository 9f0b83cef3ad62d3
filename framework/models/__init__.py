"""Loads stock transformers models, runs them on micro-batches, and saves them. MODELS holds their sources."""

from framework.models.forward.embedder import Embedder
from framework.models.forward.heads import Head, ModelOutput
from framework.models.forward.packed import PackedModel
from framework.models.forward.probe import choose_packing, pack_language_model
from framework.models.layers import decoder_layers
from framework.models.loading.causal_source import CausalLMSource
from framework.models.loading.classifier_source import ClassifierSource
from framework.models.loading.embedding_source import EmbeddingSource
from framework.models.loading.fingerprint import Fingerprint, fingerprint
from framework.models.loading.reranker_source import RerankerSource
from framework.models.loading.source import MODELS, ModelSource, load_exact, model_source
from framework.models.loading.text_classifier_source import TextClassifierSource
from framework.models.lora import base_model_of, has_adapter
from framework.models.manifest import RunSummary
from framework.models.reference_table import ReferenceTable
from framework.models.saving.weights import export_model

__all__ = [
    "MODELS",
    "CausalLMSource",
    "ClassifierSource",
    "Embedder",
    "EmbeddingSource",
    "Fingerprint",
    "Head",
    "ModelOutput",
    "ModelSource",
    "PackedModel",
    "ReferenceTable",
    "RerankerSource",
    "RunSummary",
    "TextClassifierSource",
    "base_model_of",
    "choose_packing",
    "decoder_layers",
    "export_model",
    "fingerprint",
    "has_adapter",
    "load_exact",
    "model_source",
    "pack_language_model",
]
