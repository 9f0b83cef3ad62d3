"""Finds a model or data set by its name: in a folder, on Hugging Face or on ModelScope, or in their caches."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, get_args

from framework.core.console import say, warn
from framework.core.errors import UserError, first_line
from framework.core.files import read_json_file

Hub = Literal["auto", "huggingface", "modelscope"]
HUB_VARIABLE = "ESPALIER_HUB"
HUB_TITLES = {"huggingface": "Hugging Face", "modelscope": "ModelScope"}
HUB_LOGINS = {"huggingface": "hf auth login", "modelscope": "modelscope login"}
# Other programs' copies of a model, and the scripts and descriptions that the library `datasets` must not be given.
_UNUSED_FILES = {
    "model": ["*.gguf", "*.h5", "*.msgpack", "*.onnx", "*.ot", "*.tflite", "onnx/*", "openvino/*", "original/*"],
    "dataset": ["*.py", "dataset_infos.json"],
}
_PICKLED_WEIGHTS = ["*.bin", "*.pt", "*.pth"]
_MISTRAL_COPY = "consolidated*.safetensors"
_decisions: ContextVar[dict[tuple[str | None, ...], "Location"] | None] = ContextVar("hub_decisions", default=None)


class _NotOnHub(UserError):
    """The hub cannot give the model or data set."""


@dataclass(frozen=True)
class Location:
    """Where a model or data set was found.

    Attributes:
        name: The local folder, or the id on the hub.
        revision: The hub's branch, tag or commit.
        hub: `huggingface` or `modelscope`, or None for a local folder.
        folder: The cached copy on this machine, if it must be read from there and not by its id.
        is_offline: Whether the hub was not reached or is not to be asked again, so that only the cache is read.
        commit: The commit that `revision` stood for when a model was found on Hugging Face.
        listing: The files of that commit, if the hub has listed them. Asking for an absent one would take a request.
    """

    name: str
    revision: str | None = None
    hub: str | None = None
    folder: str | None = None
    is_offline: bool = False
    commit: str | None = None
    listing: frozenset[str] | None = field(default=None, compare=False, repr=False)

    @property
    def path(self) -> str:
        """The name to give to transformers, peft and datasets, with `pinned` as the revision."""
        return self.folder or self.name

    @property
    def pinned(self) -> str | None:
        """The revision to pass along with `path`. A cached folder holds one revision only, and needs none."""
        return None if self.folder else self.commit or self.revision

    @property
    def portable_name(self) -> str:
        """The hub id or the absolute path, which finds it from any working directory."""
        return self.name if self.hub else str(Path(self.name).resolve())

    def file(self, name: str) -> Path | None:
        """Return the local path of one of its files, which is downloaded if needed, or None if it has no such file."""
        from transformers.utils import cached_file

        if self.listing is not None and name not in self.listing:
            return None
        found = cached_file(self.path, name, revision=self.pinned, _raise_exceptions_for_missing_entries=False)
        return Path(found) if found else None

    def fetch_weights(self) -> None:
        """Download the weights from ModelScope, which `locate` does not. transformers fetches Hugging Face's itself."""
        if self.hub != "modelscope" or self.is_offline:
            return
        folder = Path(self.path)
        # Mistral's repositories hold the weights twice. Pickled ones are fetched only if there are no safetensors.
        for skipped in ([*_PICKLED_WEIGHTS, _MISTRAL_COPY], [_MISTRAL_COPY]):
            _download_from_modelscope(self.name, self.revision, "model", skipped)
            if any(folder.glob("*.safetensors")):
                break
        # The layers of a sentence-transformers folder may be pickled although its transformer is not.
        layers = [config.parent for config in folder.glob("*_Dense/config.json")]
        if pickled := [f"{layer.name}/pytorch_model.bin" for layer in layers if not any(layer.glob("*.safetensors"))]:
            _download_from_modelscope(self.name, self.revision, "model", [], pickled)

    def weight_files(self) -> list[Path]:
        """Return the files from which transformers or peft loads the weights, and fetch them from Hugging Face."""
        for name in ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin"):
            if single := self.file(name):
                return [single.absolute()]
            if not name.startswith("adapter") and (index := self.file(f"{name}.index.json")):
                shards = sorted(set(read_json_file(index)["weight_map"].values()))
                return [(self.file(shard) or index.parent / shard).absolute() for shard in shards]
        return []


def default_hub() -> Hub:
    """Return the hub that the environment variable `ESPALIER_HUB` names, or `auto` if it is not set."""
    given = os.environ.get(HUB_VARIABLE, "").strip().lower() or "auto"
    for hub in get_args(Hub):
        if hub == given:
            return hub
    raise UserError(f"{HUB_VARIABLE} is '{given}'. Set it to huggingface or modelscope.")


def check_path(name: str) -> None:
    """Raise a UserError if `name` is not a folder and could not be a hub's id either."""
    path = Path(name).expanduser()
    if os.path.isfile(path):
        raise UserError(f"'{name}' is a file. Name the folder.")
    if _is_work_folder(path):
        raise UserError(f"'{name}' is the work folder of a run. Name its model, '{Path(name, 'output')}'.")
    if not os.path.isdir(path) and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise UserError(f"there is no folder '{name}'. Check the path.")


def _is_work_folder(path: Path) -> bool:
    """A run has a `config.json` too, which transformers would take for a model's."""
    if not (os.path.isfile(path / "log.jsonl") and os.path.isfile(path / "config.json")):
        return False
    config = read_json_file(path / "config.json")
    return isinstance(config, dict) and "train" in config and "model_type" not in config


def locate(name: str, revision: str | None = None, hub: Hub = "auto", kind: str = "model") -> Location:
    """Find a model or data set, without downloading a model's weights.

    Args:
        name: A local folder, or an id on a hub.
        revision: The hub's branch, tag or commit.
        hub: The hub to ask. `auto` is that of `ESPALIER_HUB`. Without that it is Hugging Face, or ModelScope if only
            its cache has the name.
        kind: `model` or `dataset`.

    Raises:
        UserError: The hub does not give it. No other hub is tried.
    """
    decisions = _decisions.get()
    if decisions is None:
        return _locate(name, revision, hub, kind)
    question = name, revision, hub, kind
    if question not in decisions:
        decisions[question] = _locate_together(name, revision, hub, kind)
    return decisions[question]


@contextmanager
def deciding_together() -> Iterator[None]:
    """Let `locate` look for each name once, and give all ranks rank 0's answer. All ranks must make the same calls."""
    token = _decisions.set({})
    try:
        yield
    finally:
        _decisions.reset(token)


def _locate_together(name: str, revision: str | None, hub: Hub, kind: str) -> Location:
    from framework.core.runtime import distributed

    found = distributed.run_on_main(lambda: _locate(name, revision, hub, kind))
    if found.hub is None:
        distributed.run_on_all_ranks(lambda: _require_folder(name))
        return _locate(name, revision, hub, kind)
    if found.folder is None:
        return found
    chosen = found.hub

    def own_copy() -> Location | None:
        """The folder is in rank 0's cache, so the first rank of each other machine makes sure of its own."""
        return None if distributed.local_rank() or distributed.is_main() else _locate(name, revision, chosen, kind)

    return distributed.run_on_all_ranks(own_copy)[distributed.rank() - distributed.local_rank()] or found


def _require_folder(name: str) -> None:
    if not Path(name).expanduser().is_dir():
        raise UserError(f"only some of the machines have the folder '{name}'. Copy it to all of them.")


def _locate(name: str, revision: str | None, hub: str, kind: str) -> Location:
    check_path(name)
    if Path(name).expanduser().is_dir():
        return Location(str(Path(name).expanduser()) if name.startswith("~") else name)
    is_open = hub == "auto" and default_hub() == "auto"
    if hub == "auto":
        hub = _usual_hub(name, revision, kind) if is_open else default_hub()
    try:
        return (_locate_on_huggingface if hub == "huggingface" else _locate_on_modelscope)(name, revision, kind)
    except _NotOnHub as absent:
        reason = f"there is no such folder, {absent}" if kind == "model" else str(absent)
    advice = f"Check the name and the network. For a private one, log in with `{HUB_LOGINS[hub]}`."
    # The other hub is not tried, since the same id may belong to someone else there.
    if is_open and "/" in name:
        (other,) = HUB_TITLES.keys() - {hub}
        advice += f" To take it from {HUB_TITLES[other]}, set its `hub` to {other}, or {HUB_VARIABLE}={other}."
    raise UserError(f"{reason}. {advice}")


def _usual_hub(name: str, revision: str | None, kind: str) -> str:
    """Return Hugging Face, unless this machine has the name from ModelScope alone. Every id there has an owner."""
    if "/" in name and not _in_huggingface_cache(name, kind) and _modelscope_cache_folder(name, revision, kind):
        say(f"'{name}' comes from ModelScope, as it did before on this machine.")
        return "modelscope"
    return "huggingface"


def _is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def _not_found_error(hub: str, kind: str, revision: str | None) -> _NotOnHub:
    what = "data set" if kind == "dataset" else kind
    return _NotOnHub(f"{HUB_TITLES[hub]} has no such {what}" + (f" at the revision '{revision}'" if revision else ""))


def _gated_error(hub: str) -> UserError:
    return UserError(
        f"it is gated or private on {HUB_TITLES[hub]}. Ask for access on its page there, then run `{HUB_LOGINS[hub]}`."
    )


def _from_cache(hub: str, name: str, revision: str | None, is_cached: bool, folder: str | None) -> Location:
    """Return the location of the cached copy when the hub is offline or cannot be reached."""
    state = "is not asked, since HF_HUB_OFFLINE is set" if _is_offline() else "cannot be reached"
    if not is_cached:
        raise _NotOnHub(f"{HUB_TITLES[hub]} {state}, and its cache has no copy")
    if not _is_offline():
        warn(f"{HUB_TITLES[hub]} {state}, so '{name}' comes from its cache.")
    return Location(name, revision, hub, folder, is_offline=True)


def _in_huggingface_cache(name: str, kind: str) -> bool:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"{kind}s--{name.replace('/', '--')}", "snapshots").is_dir()


def _huggingface_cache_folder(name: str, revision: str | None) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    for file_name in ("config.json", "adapter_config.json"):
        cached = try_to_load_from_cache(name, file_name, revision=revision)
        if isinstance(cached, str):
            return str(Path(cached).parent)
    return None


def _locate_on_huggingface(name: str, revision: str | None, kind: str) -> Location:
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    try:
        url = hf_hub_url(name, "config.json" if kind == "model" else "README.md", repo_type=kind, revision=revision)
        get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except errors.EntryNotFoundError:  # The repository is there. An adapter has no such file.
        pass
    except errors.GatedRepoError:
        if not _in_huggingface_cache(name, kind):
            raise _gated_error("huggingface") from None
    except errors.HFValidationError:
        raise _not_found_error("huggingface", kind, None) from None
    except Exception as error:  # Each release of the client has other classes for a failed connection.
        folder = _huggingface_cache_folder(name, revision) if kind == "model" else None
        is_cached = folder is not None or (kind == "dataset" and _in_huggingface_cache(name, kind))
        if _http_status(error) in (401, 403, 404) and not is_cached:
            raise _not_found_error("huggingface", kind, revision) from None
        return _from_cache("huggingface", name, revision, is_cached, folder)
    found = Location(name, revision, "huggingface")
    if kind != "model":
        return found
    # Fetching a file by the revision's name also records its commit in the cache, for use without a network.
    config = found.file("config.json") or found.file("adapter_config.json")
    if config is None:
        return found
    commit = config.parent.name
    return replace(found, commit=commit, listing=_listing(name, commit))


def _listing(name: str, commit: str) -> frozenset[str] | None:
    """Return the files of a model's commit, or None if the hub will not list them, as some mirrors do not."""
    from huggingface_hub import errors, list_repo_files

    try:
        return frozenset(list_repo_files(name, revision=commit)) or None
    except errors.HfHubHTTPError:
        return None


def _http_status(error: BaseException) -> int | None:
    """Return the HTTP status that an error or one of its causes carries, or None."""
    response = getattr(error, "response", None)
    if status := getattr(response, "status_code", None) or getattr(error, "status_code", None):
        return status
    return _http_status(error.__cause__) if error.__cause__ else None


def _modelscope_snapshot(name: str, revision: str | None, kind: str, **options: object) -> str:
    from modelscope.hub.snapshot_download import snapshot_download

    if "MODELSCOPE_LOG_LEVEL" not in os.environ:  # This quiets its log lines, and leaves its progress bars.
        logging.getLogger("modelscope_hub").setLevel(logging.WARNING)
    return snapshot_download(name, revision or "master", repo_type=kind, **options)


def _modelscope_cache_folder(name: str, revision: str | None, kind: str) -> str | None:
    from modelscope_hub.errors import HubError

    try:
        return _modelscope_snapshot(name, revision, kind, local_files_only=True)
    except (HubError, OSError, ValueError):
        return None


def _download_from_modelscope(
    name: str, revision: str | None, kind: str, skipped: Sequence[str], only: Sequence[str] | None = None
) -> str:
    """Download all files, or `only` some, but not the `skipped` patterns, and return the folder.

    A hub that is down raises ConnectionError.
    """
    from modelscope_hub.errors import HubError

    try:
        return _modelscope_snapshot(
            name, revision, kind, ignore_patterns=[*_UNUSED_FILES[kind], *skipped], allow_patterns=only
        )
    except (HubError, OSError) as error:
        failures = [error, *getattr(error, "failed_files", {}).values()]
        if {401, 403} & set(map(_http_status, failures)):
            raise _gated_error("modelscope") from None
        if _http_status(error) in (400, 404):
            raise _not_found_error("modelscope", kind, revision) from None
        if len(failures) > 1:
            raise UserError(
                f"its download from ModelScope broke off ({first_line(failures[1])}). Run again to continue it."
            ) from None
        raise ConnectionError("ModelScope cannot be reached.") from None


def _locate_on_modelscope(name: str, revision: str | None, kind: str) -> Location:
    if not _is_offline():
        with suppress(ConnectionError):
            weights = ["*.safetensors", *_PICKLED_WEIGHTS] if kind == "model" else []
            folder = _download_from_modelscope(name, revision, kind, skipped=weights)
            if not any(Path(folder).iterdir()):
                raise _not_found_error("modelscope", kind, revision)
            return Location(name, revision, "modelscope", folder)
    cached = _modelscope_cache_folder(name, revision, kind)
    return _from_cache("modelscope", name, revision, cached is not None, cached)
