"""Uploads a model's folder to Hugging Face or ModelScope, through their own clients."""

import re
from pathlib import Path

from framework.core import UserError, first_line
from framework.core.hub import HUB_LOGINS, HUB_TITLES

# Left over from an earlier upload, these would be loaded in place of the new weights.
_REPLACED_FILES = ["model*.safetensors", "model.safetensors.index.json", "adapter_*"]


def check_repository(name: str) -> None:
    """Raise a UserError unless `name` can be a repository's id on both hubs."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII):
        raise UserError(f"--push: '{name}' is no repository's id. Write it as owner/name.")


def upload_model(folder: Path, name: str, hub: str = "huggingface", is_public: bool = False) -> str:
    """Upload `folder` to the repository `name`, which is created if there is none, and return its address.

    Raises:
        UserError: The upload has failed, or the repository is public and `is_public` is not set.
    """
    check_repository(name)
    upload = _to_huggingface if hub == "huggingface" else _to_modelscope
    try:
        return upload(folder, name, is_public)
    except UserError:
        raise
    except Exception as error:  # The clients have many classes for a refusal and for a failed connection.
        raise UserError(
            f"--push: cannot upload to '{name}' on {HUB_TITLES[hub]} ({first_line(error)}). Check the network, and log "
            f"in with `{HUB_LOGINS[hub]}` and a token that may write. The model is in '{folder}': name that folder to "
            "try again."
        ) from None


def _refuse_public(name: str) -> UserError:
    return UserError(f"--push: '{name}' exists and is public. Add --public to upload there, or name another.")


def _to_huggingface(folder: Path, name: str, is_public: bool) -> str:
    from huggingface_hub import HfApi

    api = HfApi()
    address = api.create_repo(name, private=not is_public, exist_ok=True)
    if not is_public and not api.model_info(name).private:
        raise _refuse_public(name)
    api.upload_folder(repo_id=name, folder_path=folder, delete_patterns=_REPLACED_FILES)
    return str(address)


def _to_modelscope(folder: Path, name: str, is_public: bool) -> str:
    from modelscope_hub import HubApi
    from modelscope_hub.config import get_default_config

    api = HubApi()
    if not api.repo_exists(name, "model"):
        api.create_repo(name, "model", visibility="public" if is_public else "private")
    elif not is_public:
        repository = api.get_repo(name, "model")
        # ModelScope's two interfaces each fill in one of these fields.
        if not repository.private and getattr(repository.visibility, "name", None) != "PRIVATE":
            raise _refuse_public(name)
    api.upload_folder(name, "model", folder, use_cache=False)  # Its cache would be a file in the export.
    return f"{get_default_config().endpoint}/models/{name}"
