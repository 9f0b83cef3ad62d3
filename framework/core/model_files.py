"""Tells by its name which part a file plays in a model's folder. A name may begin with subfolders."""

import re
from pathlib import Path, PurePosixPath

_DOCUMENTS = "README.md", "LICENSE"
_OPENERS = "config.json", "adapter_config.json", "state.json"
_WEIGHTS = re.compile(
    r"(model|adapter_model)(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json|adapter_config\.json"
)
_OTHERS = re.compile(
    r"(pytorch_model|adapter_model)(-\d+-of-\d+)?\.bin|pytorch_model\.bin\.index\.json"
    r"|((generation|tokenizer|processor|preprocessor|video_preprocessor|audio_tokenizer|sentence_bert)_)?config\.json"
    r"|(configuration|modules|config_sentence_transformers|special_tokens_map|added_tokens|tokenizer|tekken)\.json"
    r"|chat_template\.(jinja|json)|vocab\.(json|txt)|merges\.txt|(tokenizer|spiece|spm|sentencepiece\.bpe)\.model"
)
# An export's adapter, and the modules of sentence-transformers, such as `1_Pooling`.
_SUBFOLDERS = re.compile(r"(adapter/)?(\d+_[A-Z]\w*/)?")
_TEMPLATES = re.compile(r"(adapter/)?additional_chat_templates/[^/]+\.jinja")


def is_document(name: str) -> bool:
    """Return whether the file is for people alone, so that no version of it changes the model."""
    return PurePosixPath(name).name in _DOCUMENTS


def is_weights(name: str) -> bool:
    """Return whether the file decides which weights transformers or peft load from its folder."""
    return _WEIGHTS.fullmatch(PurePosixPath(name).name) is not None


def holds_weights(folder: Path) -> bool:
    """Return whether any file directly in `folder` `is_weights`."""
    return any(is_weights(path.name) for path in folder.glob("*"))


def opens_folder(name: str) -> bool:
    """Return whether a loader takes the file's folder for a model, an adapter or a checkpoint once it is there."""
    return PurePosixPath(name).name in _OPENERS


def is_loaded(name: str) -> bool:
    """Return whether transformers, peft, sentence-transformers or ModelScope would read the file as the model's."""
    file = PurePosixPath(name).name
    is_known = is_weights(file) or _OTHERS.fullmatch(file)
    return bool(_TEMPLATES.fullmatch(name) or (is_known and _SUBFOLDERS.fullmatch(name.removesuffix(file))))
