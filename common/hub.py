"""Finds a model's or an adapter's folder: on this host, in the hub's cache, or on the Hugging Face hub.

huggingface_hub is imported only where it is used. A service that is given a folder saves that time.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvbaton.common.errors import Code, KvbatonError


def local_folder(name: str) -> Path | None:
    """None if it can only be a name on the hub."""
    if (folder := Path(os.path.expanduser(name))).is_dir():
        return folder.absolute()
    if name.startswith((".", "/", "~")) or folder.exists():
        raise KvbatonError(f"{name} is not a folder. Give a folder, or a name on the hub.")
    return None


def cached_snapshot(repository: str, revision: str | None, names: list[str]) -> Path | None:
    """The folder in the hub's cache, if it has all these files. It needs no network."""
    from huggingface_hub import errors, try_to_load_from_cache

    with suppress(errors.HFValidationError):
        if isinstance(first := try_to_load_from_cache(repository, names[0], revision=revision), str):
            snapshot = Path(first).parent
            return snapshot if all((snapshot / name).is_file() for name in names) else None
    return None


def download(repository: str, revision: str | None, names: list[str]) -> Path | None:
    """Downloads the files that exist, and returns their folder. None if the first does not exist."""
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    try:
        # The commit is taken from a file, because a mirror's API may name a newer one than it has files of.
        commit = Path(str(hf_hub_download(repository, names[0], revision=revision))).parent.name
        return Path(str(snapshot_download(repository, revision=commit, allow_patterns=names)))
    except errors.RevisionNotFoundError:
        message = f"{repository} has no revision {revision}. Give --revision a branch, a tag or a commit."
        raise KvbatonError(message, Code.NOT_FOUND) from None
    except errors.GatedRepoError:
        raise KvbatonError(f"{repository} is gated. Accept its terms on the hub and set HF_TOKEN.") from None
    except (errors.HFValidationError, errors.RepositoryNotFoundError):
        message = f"{repository} is neither a folder nor a model on the hub. For a private one, set HF_TOKEN."
        raise KvbatonError(message, Code.NOT_FOUND) from None
    except errors.RemoteEntryNotFoundError:
        return None
    except (OSError, errors.HfHubHTTPError) as error:
        message = (
            f"Could not download {repository}: {error} Check the name and the network, or give a folder."
        )
        raise KvbatonError(message, Code.UNAVAILABLE) from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise KvbatonError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise KvbatonError(f"{path} must hold a JSON object.")
    return content
