"""Uploads a model's folder to Hugging Face or ModelScope, through their own clients."""

import re
import shutil
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path

from framework.core import UserError, first_line, say
from framework.core.hub import HUB_LOGINS, HUB_TITLES
from framework.core.model_files import is_document, is_loaded
from framework.core.owned import files_in
from framework.export.contents import model_files, without_local_paths


def check_repository(name: str) -> None:
    """Raise a UserError unless `name` can be a repository's id on both hubs."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII):
        raise UserError(f"--push: '{name}' is no repository's id. Write it as owner/name.")


def upload_model(folder: Path, name: str, hub: str = "huggingface", is_public: bool = False) -> str:
    """Upload the model in `folder` to the repository `name`, which is created if there is none. Return its address.

    Only the model's own files are sent. Those of an earlier model there are removed, and any others stay.

    Raises:
        UserError: The upload has failed, or the repository is public and `is_public` is not set.
    """
    check_repository(name)
    upload = _to_huggingface if hub == "huggingface" else _to_modelscope
    files = model_files(folder)
    cleaned = without_local_paths(files)
    say(f"uploading {len(files)} files of {folder} to '{name}':")
    for file, path in files.items():
        say(f"  {file} ({path.stat().st_size:,} bytes{', without its local paths' * (file in cleaned)})")
    if others := sorted(set(files_in(folder)) - files.keys()):
        say(f"left out, since they are not the model's: {', '.join(others[:10])}{', ...' * (len(others) > 10)}")
    try:
        # The clients are shown a folder that holds nothing else.
        with tempfile.TemporaryDirectory() as view:
            for file, path in files.items():
                _place(Path(view, file), cleaned.get(file, path))
            return upload(Path(view), name, is_public)
    except UserError:
        raise
    except Exception as error:  # The clients have many classes for a refusal and for a failed connection.
        raise UserError(
            f"--push: cannot upload to '{name}' on {HUB_TITLES[hub]} ({first_line(error)}). Check the network, and log "
            f"in with `{HUB_LOGINS[hub]}` and a token that may write. The model is in '{folder}': name that folder to "
            "try again."
        ) from None


def _place(place: Path, content: Path | bytes) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        place.write_bytes(content)
        return
    try:
        place.symlink_to(content.resolve())
    except OSError:  # Windows allows links only to some users.
        shutil.copyfile(content, place)


def _stale(present: Iterable[str], sent: Collection[str]) -> list[str]:
    """Return and print the repository's files that a loader would mix with those that are `sent`."""
    earlier = (file for file in present if is_loaded(file) or (file.startswith("adapter/") and is_document(file)))
    if stale := sorted(set(earlier) - set(sent)):
        say(f"removing the files of an earlier model from the repository: {', '.join(stale)}")
    return stale


def _refuse_public(name: str) -> UserError:
    return UserError(f"--push: '{name}' exists and is public. Add --public to upload there, or name another.")


def _to_huggingface(folder: Path, name: str, is_public: bool) -> str:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api = HfApi()
    address = api.create_repo(name, private=not is_public, exist_ok=True)
    if not is_public and not api.model_info(name).private:
        raise _refuse_public(name)
    sent = files_in(folder)
    removals = [CommitOperationDelete(file) for file in _stale(api.list_repo_files(name), sent)]
    additions = [CommitOperationAdd(file, folder / file) for file in sent]
    api.create_commit(name, [*removals, *additions], commit_message="Upload the model")
    return str(address)


def _to_modelscope(folder: Path, name: str, is_public: bool) -> str:
    from modelscope_hub import HubApi
    from modelscope_hub.config import get_default_config

    api = HubApi()
    is_new = not api.repo_exists(name, "model")
    if is_new:
        api.create_repo(name, "model", visibility="public" if is_public else "private")
    elif not is_public:
        repository = api.get_repo(name, "model")
        # ModelScope's two interfaces each fill in one of these fields.
        if not repository.private and getattr(repository.visibility, "name", None) != "PRIVATE":
            raise _refuse_public(name)
    present = [] if is_new else [file.path for file in api.list_repo_files(name, "model")]
    api.upload_folder(name, "model", folder, use_cache=False)
    if stale := _stale(present, files_in(folder)):
        api.delete_files(name, "model", stale)
    return f"{get_default_config().endpoint}/models/{name}"
