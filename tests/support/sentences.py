"""Tiny embedding models, rows for them, and sentence-transformers as their oracle."""

import random

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import processors
from transformers import AutoConfig, AutoModel

from tests.support import tiny
from tests.support.runs import WORDS

_ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_BERT = {**_ENCODER, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "max_position_embeddings": 200}
_LOCAL = {"local_attention": 6, "global_attn_every_n_layers": 2, "cls_token_id": 1, "sep_token_id": 2}
FAMILIES = {
    "bert": _BERT,
    "roberta": _BERT,
    "xlm-roberta": _BERT,
    "distilbert": {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4, "dropout": 0.0, "attention_dropout": 0.0},
    "modernbert": {**_ENCODER, **_LOCAL},
    "gemma3_text": {**tiny.FAMILIES["gemma3_text"], "use_bidirectional_attention": True},
    "mpnet": _BERT,  # Attention code of its own.
    "llama": tiny.FAMILIES["llama"],
    "qwen3": tiny.FAMILIES["qwen3"],
}
DECODERS = {"llama", "qwen3"}


def save(folder, family="bert", **settings):
    """A plain transformers folder. A decoder's tokenizer has a chat template, which must not be used."""
    pad = 1 if family == "mpnet" else 0
    tokens = {"vocab_size": tiny.VOCABULARY, "pad_token_id": pad, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model(family, **(FAMILIES[family] | tokens | settings)))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.15 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    tokenizer = tiny.tokenizer(template=tiny.CHATML if family in DECODERS else None)
    if family not in DECODERS:
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single="<|im_start|> $A </s>", special_tokens=[("<|im_start|>", 3), ("</s>", 2)]
        )
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_for_pairs(folder, family="bert"):
    """A model to start a reranker from: an encoder whose tokenizer takes pairs, or a decoder that has yes and no."""
    if family in DECODERS:
        merges = [("y", "e"), ("ye", "s"), ("n", "o"), ("t", "h"), ("th", "e")]
        return tiny.save(folder, family, tokens=tiny.tokenizer(merges=merges))
    save(
        folder,
        family,
        **{"modernbert": {"classifier_pooling": "mean"}, "distilbert": {"seq_classif_dropout": 0}}.get(family, {}),
    )
    tokenizer = tiny.tokenizer(template=None)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|im_start|> $A </s>",
        pair="<|im_start|> $A </s> $B:1 </s>:1",
        special_tokens=[("<|im_start|>", 3), ("</s>", 2)],
    )
    if family == "bert":
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = [
            "input_ids",
            "token_type_ids",
            "attention_mask",
        ]
    tokenizer.save_pretrained(folder)
    return str(folder)


def peer(folder, pooling="mean", layers=(), include_prompt=True, chat=False, **arguments):
    text = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
    plain = {} if chat else {"modality_config": text, "module_output_name": "token_embeddings"}
    parts = [modules.Transformer(folder, **plain), modules.Pooling(32, pooling, include_prompt), *layers]
    return SentenceTransformer(modules=parts, device="cpu", **arguments).eval()


def embed(model, texts, prompt=None):
    """Each text alone, with gradients."""
    return torch.cat([model(model.preprocess([text], prompt=prompt))["sentence_embedding"] for text in texts])


def texts(count, seed=0):
    generator = random.Random(seed)
    return [f"{seed}.{i} {' '.join(generator.choices(WORDS, k=generator.randint(1, 6)))}" for i in range(count)]


def triples(count, negatives=1):
    """With `negatives` of None, their number varies."""
    return [
        {"query": query, "positive": positive, "negatives": texts(i % 3 if negatives is None else negatives, i + 2)}
        for i, (query, positive) in enumerate(zip(texts(count, 0), texts(count, 1), strict=True))
    ]


def scored(count, levels=4):
    pairs = enumerate(zip(texts(count, 0), texts(count, 1), strict=True))
    return [{"sentence1": one, "sentence2": other, "score": i % levels / (levels - 1)} for i, (one, other) in pairs]


def classed(count, classes=3):
    return [{"text": text, "label": f"class {index % classes}"} for index, text in enumerate(texts(count))]


def labelled(count):
    """Texts of three classes, each of which names its own."""
    generator = random.Random(0)
    names = ["north", "plan", "rest"] * count
    texts = [" ".join([*generator.choices(WORDS[:3], k=1 + index % 5), names[index]]) for index in range(count)]
    return [{"text": f"{index} {text}", "label": names[index]} for index, text in enumerate(texts)]
