"""Finds a model or data set by its name: in a folder, on Hugging Face or on ModelScope, or in their caches."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from framework.core.config.schema import Hub
from framework.core.console import say, warn
from framework.core.errors import UserError, first_line

_TITLES = {"huggingface": "Hugging Face", "modelscope": "ModelScope"}
_LOGINS = {"huggingface": "hf auth login", "modelscope": "modelscope login"}
# Other programs' copies of a model, and the scripts and descriptions that the library `datasets` must not be given.
_UNUSED = {
    "model": ["*.gguf", "*.h5", "*.msgpack", "*.onnx", "*.ot", "*.tflite", "onnx/*", "openvino/*", "original/*"],
    "dataset": ["*.py", "dataset_infos.json"],
}
_PICKLED = ["*.bin", "*.pt", "*.pth"]


class _Absent(UserError):
    """What another hub may yet have."""


@dataclass(frozen=True)
class Location:
    name: str
    revision: str | None = None
    hub: str | None = None
    """None for a folder of the user's."""
    folder: str | None = None
    """A hub's copy on this machine, if that is what must be read."""
    is_offline: bool = False

    @property
    def path(self) -> str:
        """What transformers, peft and datasets are given, with `pinned` as the revision."""
        return self.folder or self.name

    @property
    def pinned(self) -> str | None:
        return None if self.folder else self.revision

    @property
    def portable_name(self) -> str:
        """The way to it from any working directory."""
        return self.name if self.hub else str(Path(self.name).resolve())

    def file(self, name: str) -> Path | None:
        """One of its files on this machine, or None if it has no such file."""
        from transformers.utils import cached_file

        found = cached_file(self.path, name, revision=self.pinned, _raise_exceptions_for_missing_entries=False)
        return Path(found) if found else None

    def fetch_weights(self) -> None:
        """`locate` leaves them on the hub. transformers fetches those on Hugging Face itself."""
        if self.hub != "modelscope" or self.is_offline:
            return
        for skipped in (_PICKLED, []):
            _download(self.name, self.revision, "model", skipped)
            if any(Path(self.path).glob("*.safetensors")):
                return


def check_path(name: str) -> None:
    """Refuse what is neither a folder nor could be a hub's id."""
    path = Path(name).expanduser()
    if os.path.isfile(path):
        raise UserError(f"'{name}' is a file. Name the folder.")
    if not os.path.isdir(path) and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise UserError(f"there is no folder '{name}'. Check the path.")


def locate(name: str, revision: str | None = None, hub: Hub = "auto", kind: str = "model") -> Location:
    """`auto` tries Hugging Face and then ModelScope, or ModelScope first if only its cache has the name.

    A UserError says why no hub gives it. `kind` is `model` or `dataset`.
    """
    check_path(name)
    if Path(name).expanduser().is_dir():
        return Location(str(Path(name).expanduser()) if name.startswith("~") else name)
    hubs = [hub] if hub != "auto" else ["huggingface", "modelscope"] if "/" in name else ["huggingface"]
    if len(hubs) > 1 and not _in_huggingface_cache(name, kind) and _in_modelscope_cache(name, revision, kind):
        hubs.reverse()
    reasons = []
    for tried in hubs:
        try:
            location = (_on_huggingface if tried == "huggingface" else _on_modelscope)(name, revision, kind)
        except _Absent as absent:
            reasons.append(str(absent))
            continue
        if reasons:
            say(f"{reasons[0]}, so '{name}' comes from {_TITLES[tried]}.")
        return location
    reasons[0] = "there is no such folder, " * (kind == "model") + reasons[0]
    logins = " or ".join(f"`{_LOGINS[tried]}`" for tried in hubs)
    raise UserError(
        f"{', and '.join(reasons)}. Check the name and the network. For a private one, log in with {logins}."
    )


def _is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def _lacks(hub: str, kind: str, revision: str | None) -> _Absent:
    what = "data set" if kind == "dataset" else kind
    return _Absent(f"{_TITLES[hub]} has no such {what}" + (f" at the revision '{revision}'" if revision else ""))


def _gated(hub: str) -> UserError:
    return UserError(
        f"it is gated or private on {_TITLES[hub]}. Ask for access on its page there, then run `{_LOGINS[hub]}`."
    )


def _from_cache(hub: str, name: str, revision: str | None, is_cached: bool, folder: str | None) -> Location:
    state = "is not asked, since HF_HUB_OFFLINE is set" if _is_offline() else "cannot be reached"
    if not is_cached:
        raise _Absent(f"{_TITLES[hub]} {state}, and its cache has no copy")
    if not _is_offline():
        warn(f"{_TITLES[hub]} {state}, so '{name}' comes from its cache.")
    return Location(name, revision, hub, folder, is_offline=True)


def _in_huggingface_cache(name: str, kind: str) -> bool:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"{kind}s--{name.replace('/', '--')}", "snapshots").is_dir()


def _on_huggingface(name: str, revision: str | None, kind: str) -> Location:
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    try:
        url = hf_hub_url(name, "config.json" if kind == "model" else "README.md", repo_type=kind, revision=revision)
        get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except errors.EntryNotFoundError:  # The repository is there. An adapter has no such file.
        pass
    except errors.GatedRepoError:
        if not _in_huggingface_cache(name, kind):
            raise _gated("huggingface") from None
    except errors.HFValidationError:
        raise _lacks("huggingface", kind, None) from None
    except Exception as error:  # Each release of the client has other classes for a failed connection.
        found = (
            try_to_load_from_cache(name, file, revision=revision) for file in ("config.json", "adapter_config.json")
        )
        folder = next((str(Path(file).parent) for file in found if isinstance(file, str) and kind == "model"), None)
        is_cached = folder is not None or (kind == "dataset" and _in_huggingface_cache(name, kind))
        if _status(error) in (401, 403, 404) and not is_cached:
            raise _lacks("huggingface", kind, revision) from None
        return _from_cache("huggingface", name, revision, is_cached, folder)
    return Location(name, revision, "huggingface")


def _status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    found = getattr(response, "status_code", None) or getattr(error, "status_code", None)
    return found or (_status(error.__cause__) if error.__cause__ else None)


def _snapshot(name: str, revision: str | None, kind: str, **options: object) -> str:
    from modelscope.hub.snapshot_download import snapshot_download

    if "MODELSCOPE_LOG_LEVEL" not in os.environ:  # Its bars stay.
        logging.getLogger("modelscope_hub").setLevel(logging.WARNING)
    return snapshot_download(name, revision or "master", repo_type=kind, **options)


def _in_modelscope_cache(name: str, revision: str | None, kind: str) -> str | None:
    from modelscope_hub.errors import HubError

    try:
        return _snapshot(name, revision, kind, local_files_only=True)
    except (HubError, OSError, ValueError):
        return None


def _download(name: str, revision: str | None, kind: str, skipped: Sequence[str]) -> str:
    from modelscope_hub.errors import HubError

    try:
        return _snapshot(name, revision, kind, ignore_patterns=[*_UNUSED[kind], *skipped])
    except (HubError, OSError) as error:
        failures = [error, *getattr(error, "failed_files", {}).values()]
        if {401, 403} & set(map(_status, failures)):
            raise _gated("modelscope") from None
        if _status(error) in (400, 404):
            raise _lacks("modelscope", kind, revision) from None
        if len(failures) > 1:
            raise UserError(
                f"its download from ModelScope broke off ({first_line(failures[1])}). Run again to continue it."
            ) from None
        raise ConnectionError("ModelScope cannot be reached.") from None


def _on_modelscope(name: str, revision: str | None, kind: str) -> Location:
    if not _is_offline():
        try:
            folder = _download(name, revision, kind, ["*.safetensors", *_PICKLED] if kind == "model" else [])
        except ConnectionError:
            pass
        else:
            if not any(Path(folder).iterdir()):
                raise _lacks("modelscope", kind, revision)
            return Location(name, revision, "modelscope", folder)
    cached = _in_modelscope_cache(name, revision, kind)
    return _from_cache("modelscope", name, revision, cached is not None, cached)
