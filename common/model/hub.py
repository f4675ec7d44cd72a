"""Finds a model's or an adapter's folder: on this host, in the hub's cache, or on the Hugging Face hub.

huggingface_hub is imported only where it is used. A service that is given a folder saves that time.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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


def is_commit(revision: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", revision))


def latest_commit(repository: str, revision: str | None, name: str = "config.json") -> str:
    """Asks the hub for the commit of a file. Unlike a download, it never falls back on the cache."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    if revision and is_commit(revision):
        return revision
    with _hub_errors(repository, revision):
        if commit := get_hf_file_metadata(hf_hub_url(repository, name, revision=revision)).commit_hash:
            return commit
    raise KvbatonError(f"{repository} has no {name} on the hub. Check its name.")


def set_cached_revision(snapshot: Path, revision: str) -> None:
    """Makes the cache resolve a branch or a tag to this snapshot, as a download by that name would."""
    if not is_commit(revision):
        with suppress(OSError):  # the cache may be read-only
            (ref := snapshot.parents[1] / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(snapshot.name)


def download(repository: str, revision: str | None, names: list[str]) -> Path | None:
    """Downloads the files that exist, and returns their folder. None if the first does not exist."""
    from huggingface_hub import hf_hub_download, snapshot_download

    with _hub_errors(repository, revision):
        # The commit is taken from a file, because a mirror's API may name a newer one than it has files of.
        commit = Path(str(hf_hub_download(repository, names[0], revision=revision))).parent.name
        return Path(str(snapshot_download(repository, revision=commit, allow_patterns=names)))
    return None


@contextmanager
def _hub_errors(repository: str, revision: str | None) -> Iterator[None]:
    """Converts the library's errors. A missing file only ends the block."""
    from huggingface_hub import errors

    try:
        yield
    except errors.RevisionNotFoundError:
        message = f"{repository} has no revision {revision}. Give --revision a branch, a tag or a commit."
        raise KvbatonError(message, Code.NOT_FOUND) from None
    except errors.GatedRepoError:
        raise KvbatonError(f"{repository} is gated. Accept its terms on the hub and set HF_TOKEN.") from None
    except (errors.HFValidationError, errors.RepositoryNotFoundError):
        message = f"{repository} is neither a folder nor a model on the hub. For a private one, set HF_TOKEN."
        raise KvbatonError(message, Code.NOT_FOUND) from None
    except errors.RemoteEntryNotFoundError:
        pass
    except Exception as error:  # which ones its HTTP library raises depends on the version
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
