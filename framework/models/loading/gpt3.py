"""Reads the folder of one of ModelScope's GPT-3 models as transformers' GPT-2, which has the same architecture."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from framework.core import BaseModel, ModelConfig, Tokenizer, UserError
from framework.core.files import read_torch_file
from framework.data.tokens.segmenter import SEGMENTER_KEY
from framework.models.folder import read_settings

SINGLE_FILE = "pytorch_model.bin"
_MODEL_INPUTS = ("input_ids", "attention_mask")

# The defaults of ModelScope's `GPT3Config`.
_DEFAULTS = {
    "vocab_size": 25600,
    "hidden_size": 768,
    "ffn_hidden_size": None,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "max_position_embeddings": 2048,
    "layernorm_epsilon": 1e-12,
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
    "hidden_dropout": 0.1,
    "attention_dropout": 0.1,
    "bias_gelu_fusion": True,
    "apply_residual_connection_post_layernorm": False,
    "eod_id": 1,
}

# From a module's name in either format, to its name in GPT-2 and the dimension along which shards split its weight.
_MODULES = {
    "word_embeddings": ("wte", 0),
    "position_embeddings": ("wpe", None),
    "final_layernorm": ("ln_f", None),
    "input_layernorm": ("ln_1", None),
    "post_attention_layernorm": ("ln_2", None),
    "query_key_value": ("attn.c_attn", 0),
    "dense": ("attn.c_proj", 1),
    "dense_h_to_4h": ("mlp.c_fc", 0),
    "dense_4h_to_h": ("mlp.c_proj", 1),
}


class Gpt3Folder:
    """Reads either format: a `pytorch_model.bin` with BERT's `vocab.txt`, or Megatron's shards with a `tokenizer.json`.

    Anything wrong with the folder raises a UserError.

    Attributes:
        settings: The content of `config.json`, with ModelScope's defaults.
        shards: The files of the tensor-parallel shards, in order. It is empty for the single-file format.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = _DEFAULTS | read_settings(path / "config.json")
        self.shards = sorted((path / "model").glob("mp_rank_*_model_states.pt")) or sorted(
            path.glob("mp_rank_*_model_states.pt")
        )

    @staticmethod
    def is_gpt3(path: Path) -> bool:
        """Return whether the folder's `config.json`, or failing that its `configuration.json`, names GPT-3."""
        model_type = read_settings(path / "config.json").get("model_type")
        if model_type is not None:
            return model_type == "gpt3"
        model = read_settings(path / "configuration.json").get("model")
        return isinstance(model, dict) and model.get("type") == "gpt3"

    @cached_property
    def config(self) -> ModelConfig:
        """The equivalent `GPT2Config`. The two formats read different keys of `config.json`."""
        from transformers import GPT2Config

        self._check()
        settings = self.settings
        sharded = bool(self.shards)
        dropout = settings["hidden_dropout" if sharded else "hidden_dropout_prob"]
        return GPT2Config(
            vocab_size=settings["vocab_size"],
            n_positions=settings["max_position_embeddings"],
            n_embd=settings["hidden_size"],
            n_layer=settings["num_hidden_layers"],
            n_head=settings["num_attention_heads"],
            n_inner=settings["ffn_hidden_size"] if sharded else None,
            # Megatron's fused kernel is the tanh approximation.
            activation_function="gelu_pytorch_tanh" if sharded and settings["bias_gelu_fusion"] else "gelu",
            layer_norm_epsilon=settings["layernorm_epsilon"],
            embd_pdrop=dropout,
            resid_pdrop=dropout,
            attn_pdrop=settings["attention_dropout" if sharded else "attention_probs_dropout_prob"],
            bos_token_id=None,
            eos_token_id=settings["eod_id"] if sharded else None,
        )

    def _check(self) -> None:
        if not self.shards and not (self.path / SINGLE_FILE).is_file():
            raise UserError(f"it has neither {SINGLE_FILE} nor model/mp_rank_00_model_states.pt. Download it whole.")
        for rank, shard in enumerate(self.shards):
            expected = f"mp_rank_{rank:02d}_model_states.pt"
            if shard.name != expected:
                raise UserError(f"{shard.with_name(expected)} is missing. Download the model whole.")
        if self.shards and self.settings["apply_residual_connection_post_layernorm"]:
            raise UserError("it sets apply_residual_connection_post_layernorm, which GPT-2's layers cannot express.")

    def load_tokenizer(self) -> Tokenizer:
        """Return the folder's tokenizer. If it has the files of both, its format decides."""
        has_vocab = (self.path / "vocab.txt").is_file()
        if (self.path / "tokenizer.json").is_file() and (self.shards or not has_vocab):
            return self._load_jieba_tokenizer()
        if not has_vocab:
            raise UserError("it has neither vocab.txt nor tokenizer.json. Download it whole.")
        return self._load_bert_tokenizer()

    def _load_jieba_tokenizer(self) -> Tokenizer:
        from transformers import PreTrainedTokenizerFast

        tokenizer = PreTrainedTokenizerFast(
            tokenizer_file=str(self.path / "tokenizer.json"),
            model_input_names=list(_MODEL_INPUTS),
            **{SEGMENTER_KEY: "jieba"},
        )
        if "<sep>" not in tokenizer.get_vocab():
            raise UserError("its tokenizer.json has no <sep>, the token that ends an answer. Use the model's own.")
        tokenizer.add_special_tokens({"eos_token": "<sep>"})
        return tokenizer

    def _load_bert_tokenizer(self) -> Tokenizer:
        from tokenizers.processors import TemplateProcessing
        from transformers import BertTokenizer, PreTrainedTokenizerFast

        bert = BertTokenizer.from_pretrained(self.path)
        # [SEP] ends an answer, so a prompt must not get one.
        bert.backend_tokenizer.post_processor = TemplateProcessing(
            single=f"{bert.cls_token} $A", special_tokens=[(bert.cls_token, bert.cls_token_id)]
        )
        return PreTrainedTokenizerFast(
            tokenizer_object=bert.backend_tokenizer,
            model_input_names=list(_MODEL_INPUTS),
            bos_token=bert.cls_token,
            eos_token=bert.sep_token,
            pad_token=bert.pad_token,
            unk_token=bert.unk_token,
        )

    def load_model(self) -> BaseModel:
        """Return a `GPT2LMHeadModel` in fp32, with the shards joined."""
        from transformers import GPT2LMHeadModel

        with torch.device("meta"):
            shapes = {name: tensor.shape for name, tensor in GPT2LMHeadModel(self.config).named_parameters()}
        parts = [_read_tensors(file) for file in self.shards or [self.path / SINGLE_FILE]]
        if any(part.keys() != parts[0].keys() for part in parts):
            raise UserError("its shards hold different layers. Only tensor-parallel shards can be read.")
        weights = dict(self._convert(name, [part[name] for part in parts], shapes) for name in parts[0])
        if missing := sorted(shapes.keys() - weights.keys()):
            raise UserError(f"it lacks {len(missing)} of the weights that config.json calls for, such as {missing[0]}.")
        return GPT2LMHeadModel.from_pretrained(
            None, config=self.config, state_dict=weights, dtype=torch.float32, use_kernels=False
        )

    def _convert(self, name: str, parts: Sequence[Tensor], shapes: Mapping[str, torch.Size]) -> tuple[str, Tensor]:
        """Return a weight's name and value in GPT-2, given its name in the files and its part from each shard."""
        module_path, _, kind = name.rpartition(".")  # The kind is "weight" or "bias".
        module = module_path.rpartition(".")[2]
        target, split_dim = _MODULES.get(module, ("", None))
        layer = re.search(r"\.layers\.(\d+)\.", name)
        target = f"transformer.h.{layer[1]}.{target}.{kind}" if layer else f"transformer.{target}.{kind}"
        if target not in shapes:
            raise UserError(f"it has a weight {name}, for which its config.json leaves no place.")
        # The bias of a layer that is split by its inputs is complete in every shard.
        tensor = parts[0] if split_dim is None or split_dim >= parts[0].ndim else torch.cat(list(parts), split_dim)
        is_linear = layer is not None and tensor.ndim == 2  # GPT-2 stores these matrices transposed.
        if (tensor.T if is_linear else tensor).shape != shapes[target]:
            raise UserError(
                f"{name} has the shape {tuple(tensor.shape)}, which does not fit config.json. Is a shard missing?"
            )
        if module == "query_key_value" and self.shards:
            # Megatron keeps each head's query, key and value together, and GPT-2 all queries first.
            tensor = tensor.unflatten(0, (self.config.n_head, 3, -1)).transpose(0, 1).flatten(0, 2)
        return target, (tensor.T if is_linear else tensor).to(torch.float32, copy=True).contiguous()


def _read_tensors(path: Path) -> dict[str, Tensor]:
    content = read_torch_file(path)
    return content.get("module", content.get("state_dict", content))
