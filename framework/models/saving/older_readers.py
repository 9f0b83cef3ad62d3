"""Completes an export's config and tokenizer files for llama.cpp and older releases of transformers.

transformers has renamed some keys. An older release, which many servers use, ignores the new names and silently takes
its defaults.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework.core import ModelConfig, Tokenizer
from framework.core.files import read_json_file, write_json_file
from framework.models.folder import FindFile
from framework.models.notes import Note

_VOCABULARY_FILES: Note[dict[str, bytes]] = Note("espalier_vocabulary_files")
_NOT_CARRIED = {"quantization_config", "_name_or_path", "auto_map", "transformers_weights"}
# By model type, the older names of `rope_theta` for each type of layer, where they are not just that.
_THETA_NAMES = {
    "gpt_neox": {"full_attention": "rotary_emb_base"},
    "modernbert": {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"},
    "modernbert-decoder": {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"},
    "gemma3_text": {"sliding_attention": "rope_local_base_freq"},
    "gemma3n_text": {"sliding_attention": "rope_local_base_freq"},
}


def add_older_config_keys(folder: Path, config: ModelConfig, published: Mapping[str, Any]) -> None:
    """Add to the folder's `config.json` the keys of the base's `published` one, and the older names of its own.

    The file is left as it was if the installed transformers would then read other settings from it.
    """
    path = folder / "config.json"
    saved = read_json_file(path)
    try:
        expected = type(config).from_pretrained(folder).to_dict()
        for base in (published, {}):
            write_json_file(path, _with_older_keys(saved, base, config))
            if _holds(type(config).from_pretrained(folder).to_dict(), expected):
                return
    except Exception:  # A model's own config class may refuse a key with any error.
        pass
    write_json_file(path, saved)


def _with_older_keys(saved: Mapping[str, Any], published: Mapping[str, Any], config: ModelConfig) -> dict[str, Any]:
    content = {key: value for key, value in published.items() if key not in _NOT_CARRIED} | dict(saved)
    for name in config.sub_configs:
        if isinstance(saved.get(name), dict):
            content[name] = _with_older_keys(saved[name], published.get(name) or {}, getattr(config, name))
    for alias, name in config.attribute_map.items():
        if name in saved and (alias in published or "experts" in alias):
            content[alias] = saved[name]
    if "torch_dtype" in content:
        content["torch_dtype"] = saved.get("dtype")
    if content.get("time_step_limit") == [0.0, {"__float__": "Infinity"}]:  # This default has a new spelling.
        del content["time_step_limit"]
    return content | _older_rope_keys(saved.get("rope_parameters") or {}, config.model_type)


def _older_rope_keys(parameters: Mapping[str, Any], model_type: str) -> dict[str, Any]:
    by_layer = parameters if "full_attention" in parameters else {"full_attention": parameters}
    names = {"full_attention": "rope_theta", **_THETA_NAMES.get(model_type, {})}
    thetas = {name: (by_layer.get(layer) or {}).get("rope_theta") for layer, name in names.items()}
    keys = {name: theta for name, theta in thetas.items() if theta}
    if not keys:
        return {}
    scaling = {key: value for key, value in (by_layer["full_attention"] or {}).items() if key != "rope_theta"}
    if (share := scaling.pop("partial_rotary_factor", None)) is not None:
        keys["rotary_pct" if model_type == "gpt_neox" else "partial_rotary_factor"] = share
    if model_type == "phi3" and "long_factor" in scaling:  # It takes exactly these three.
        scaling = {"type": "longrope", **{key: scaling[key] for key in ("short_factor", "long_factor")}}
    return keys | {"rope_scaling": None if scaling in ({}, {"rope_type": "default"}) else scaling}


def _holds(actual: object, expected: object) -> bool:
    """Return whether `actual` equals `expected`, but for further keys in its mappings."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return all(key in actual and _holds(actual[key], value) for key, value in expected.items())
    return bool(actual == expected)


def remember_vocabulary_files(tokenizer: Tokenizer, find: FindFile) -> None:
    """Keep with a tokenizer that was just loaded the files from which its `tokenizer.json` was made."""
    names = {"tokenizer.model", "tekken.json", *tokenizer.vocab_files_names.values()}
    paths = {name: find(name) for name in sorted(names - {"tokenizer.json", "tokenizer_config.json"})}
    _VOCABULARY_FILES.set(tokenizer, {name: path.read_bytes() for name, path in paths.items() if path})


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """Write a tokenizer with the vocabulary files that it came with, and with settings for older readers."""
    tokenizer.save_pretrained(folder)
    for name, content in (_VOCABULARY_FILES.get(tokenizer) or {}).items():
        if not (folder / name).exists():
            (folder / name).write_bytes(content)
    path = folder / "tokenizer_config.json"
    settings = read_json_file(path)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if hasattr(tokenizer, "backend_tokenizer"):
        # Some older tokenizer classes replace the file's post-processor with one that follows these two keys.
        around = tokenizer.encode("a")
        settings.setdefault("add_bos_token", around[:1] == [tokenizer.bos_token_id])
        settings.setdefault("add_eos_token", around[-1:] == [tokenizer.eos_token_id])
    write_json_file(path, settings)
