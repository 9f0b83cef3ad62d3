"""Tiny GPT-3 folders, written and scored by the modelscope package's own classes.

Its files are run apart from the package, whose other modules need megatron-util or an older transformers.
"""

import functools
import importlib.util
import json
import string
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, models, trainers
from torch import nn

SIZES = {"vocab_size": 128, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"max_position_embeddings": 256}
NO_DROPOUT = dict.fromkeys(
    ("hidden_dropout_prob", "attention_probs_dropout_prob", "hidden_dropout", "attention_dropout"), 0.0
)
CHINESE = "今天天气很好我们去北京大学吧，。"  # noqa: RUF001
_PACKAGE = "modelscope.models.nlp.gpt3"


class _ParallelLinear(nn.Linear):
    def __init__(self, inputs, outputs, skip_bias_add=False, **unused):
        super().__init__(inputs, outputs)
        self.skip_bias_add = skip_bias_add

    def forward(self, hidden):
        return (F.linear(hidden, self.weight), self.bias) if self.skip_bias_add else (super().forward(hidden), None)


def _masked_softmax(fp16, bf16, kind, fusion, mask_function, in_fp32, scale):
    return lambda scores, mask: mask_function(scores * (scale or 1), mask).softmax(-1)


def _megatron_util():
    """Megatron's layers as they are on one rank."""
    util = mock.MagicMock()
    util.mpu.ColumnParallelLinear = util.mpu.RowParallelLinear = _ParallelLinear
    util.mpu.VocabParallelEmbedding = lambda entries, width, **unused: nn.Embedding(entries, width)
    util.mpu.get_tensor_model_parallel_world_size = lambda: 1
    util.mpu.divide = lambda whole, parts: whole // parts
    util.mpu.split_tensor_along_last_dim = lambda tensor, parts: tensor.chunk(parts, -1)
    util.mpu.make_viewless_tensor = lambda inp, **unused: inp
    util.LayerNorm = lambda width, eps, **unused: nn.LayerNorm(width, eps)
    util.bias_gelu_impl = lambda hidden, bias: F.gelu(hidden + bias, approximate="tanh")
    util.FusedScaleMaskSoftmax = _masked_softmax
    util.get_global_memory_buffer().get_tensor = lambda shape, dtype, name: torch.zeros(shape, dtype=dtype)
    return util


@functools.cache
def modelscope():
    folder = Path(importlib.util.find_spec("modelscope").origin).parent / "models/nlp/gpt3"
    rest = mock.MagicMock(TorchModel=nn.Module, StreamingOutputMixin=object)
    utils = [f"utils.{name}" for name in ("constant", "megatron_utils", "nlp.load_checkpoint", "streaming_output")]
    stubs = {f"modelscope.{name}": rest for name in ("models", "models.nlp.gpt3", "outputs", *utils)}
    stubs |= dict.fromkeys(
        (f"megatron_util{part}" for part in ("", ".global_vars", ".model", ".model.fused_softmax")), _megatron_util()
    )
    loaded = {}
    sys.modules.update(stubs)
    try:
        for name in ("configuration", "tokenizer", "distributed_gpt3", "backbone"):
            spec = importlib.util.spec_from_file_location(f"{_PACKAGE}.{name}", folder / f"{name}.py")
            loaded[name] = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(loaded[name])
    finally:
        for name in stubs:
            del sys.modules[name]
    return SimpleNamespace(**loaded)


def _randomised(model):
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.4)
    return model.eval()


def _write_config(config, folder):
    """Today's `save_pretrained` refuses the sampling settings that this config holds."""
    Path(folder).mkdir()
    config.to_json_file(Path(folder, "config.json"), use_diff=False)


def single_model():
    return _randomised(modelscope().backbone.GPT3Model(modelscope().configuration.GPT3Config(**SIZES, **NO_DROPOUT)))


def write_gpt3(folder):
    """The single-file format."""
    model = single_model()
    _write_config(model.config, folder)
    torch.save(model.state_dict(), Path(folder, "pytorch_model.bin"))
    letters = [*string.ascii_lowercase, *string.digits]
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *dict.fromkeys(CHINESE),
        *letters,
        *(f"##{x}" for x in letters),
    ]
    Path(folder, "vocab.txt").write_text("\n".join(words), encoding="utf-8")
    return str(folder)


def write_sharded_gpt3(folder, shards, **settings):
    """Megatron's format. Returns a function from token ids to ModelScope's logits."""
    config = modelscope().configuration.GPT3Config(**SIZES, **NO_DROPOUT, ffn_hidden_size=40, **settings)
    model = _randomised(modelscope().distributed_gpt3.GPT3TransformerLanguageModel(config, nn.init.normal_, None))
    _write_config(config, folder)
    Path(folder, "configuration.json").write_text(json.dumps({"model": {"type": "gpt3"}, "megatron": {}}))
    Path(folder, "model").mkdir()
    for rank in range(shards):
        part = {}
        for name, tensor in model.state_dict().items():
            if any(layer in name for layer in ("word_embeddings", "query_key_value", "dense_h_to_4h")):
                tensor = tensor.chunk(shards, 0)[rank]
            elif name.endswith(("dense.weight", "dense_4h_to_h.weight")):
                tensor = tensor.chunk(shards, 1)[rank]
            part[f"language_model.{name}"] = tensor.clone()
        torch.save({"module": part} if shards > 1 else part, Path(folder, f"model/mp_rank_{rank:02d}_model_states.pt"))

    # Its merges cross the borders of words, so that it matters where jieba cuts.
    core = Tokenizer(models.BPE(unk_token="<unk>"))
    special = ["<unk>", "<|endoftext|>", "<sep>"]
    core.train_from_iterator([CHINESE, "\n"], trainers.BpeTrainer(special_tokens=special, show_progress=False))
    core.save(str(Path(folder, "tokenizer.json")))

    def logits(ids):
        later = torch.ones(1, 1, ids.shape[1], ids.shape[1]).triu(1).bool()
        hidden = model(ids, torch.arange(ids.shape[1])[None], later).transpose(0, 1)
        return F.linear(hidden, model.embedding.word_embeddings.weight)

    return logits
