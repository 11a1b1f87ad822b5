"""Finds a model's files in a folder or on the Hugging Face hub. Only data is fetched, never code."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import platformdirs

from transformer.errors import TransformerError, first_line
from transformer.terminal import note

_HUB_NAME = re.compile(r"(?P<repository>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w.+-]*(/\w[\w.+-]*)*))?")
CONFIG = "config.json"
PROBE_TIMEOUT_SECONDS = 5
TOKEN_HINT = "set HF_TOKEN to a token that may read it, or run: hf auth login"


class Repository:
    """A local folder, or `name` or `name@revision` on the hub. All files from the hub come from one commit."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._folder = Path(name).expanduser()
        self.is_local = self._folder.is_dir()
        if self.is_local:
            return
        if self._folder.exists() or not (parts := _HUB_NAME.fullmatch(name)):
            raise TransformerError(f"{name}: no such model folder.")
        self._hub_name, self._revision = parts["repository"], parts["revision"]
        self._snapshot: Path | None = None  # The cache's folder for the commit, once a file has been found.
        self._is_reachable: bool | None = None

    def find_cached(self, file: str) -> Path | None:
        """Return the file if it is in the folder or the hub's cache. This never uses the network."""
        if self.is_local:
            return self._folder / file if (self._folder / file).is_file() else None
        found = self._look_in_cache(file)
        return self._pin_revision(found) if isinstance(found, str) else None

    def find(self, file: str) -> Path | None:
        """Return the file, downloading it if necessary, or None if the model has no such file."""
        if self._is_settled(file):
            return self.find_cached(file)
        from huggingface_hub import errors, hf_hub_download

        try:
            found = self._pin_revision(hf_hub_download(self._hub_name, file, revision=self._revision))
        except Exception as error:  # The hub's client passes on its HTTP library's errors.
            # A mirror's plain 404 lacks the header by which the client tells a missing file from a missing hub.
            maybe_offline = isinstance(error, errors.LocalEntryNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and (not maybe_offline or _http_status(error) == 404):
                self._record_absence(file)
                return None
            raise TransformerError(f"{self.name}: {_explain_error(error, file)}") from error
        self._is_reachable = True
        return found

    def find_optional(self, file: str, warn: bool = False) -> Path | None:
        """Like `find`, but a cached model loads without the hub too. `warn` is for a file that changes the output."""
        if self._is_settled(file) or self._can_download():
            return self.find(file)
        if warn:
            note(
                f"Warning: {self.name}: its {file} isn't in the cache, and can't be downloaded. "
                "If the model has one, its settings are not followed."
            )
        return None

    def require(self, *choices: str) -> Path:
        """Return the first of these files that the model has. Cached files come first, so they work offline."""
        for lookup in (self.find_cached, self.find):
            for file in choices:
                if found := lookup(file):
                    return found
        raise self.missing_error(choices)

    def missing_error(self, choices: Sequence[str]) -> TransformerError:
        reason = "has no" if self.is_local else "is not a folder here, and on the hub it has no"
        return TransformerError(f"{self.name}: {reason} {' or '.join(choices)}.")

    def _look_in_cache(self, file: str) -> object:
        """The file's path, or the hub's mark for a file that the model lacks, or None if the cache doesn't know."""
        from huggingface_hub import errors, try_to_load_from_cache

        try:
            return try_to_load_from_cache(self._hub_name, file, revision=self._revision)
        except errors.HFValidationError as error:
            raise TransformerError(f"{self.name}: no such folder, and not a name that the hub allows.") from error

    def _is_settled(self, file: str) -> bool:
        return self.is_local or self._look_in_cache(file) is not None or os.path.exists(self._absence_mark(file))

    def _can_download(self) -> bool:
        """Whether the hub serves this commit. It is asked only once, and without the client's retries."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        if self._snapshot is None or not os.access(self._snapshot, os.W_OK):
            return False
        if self._is_reachable is None:
            self._is_reachable = False
            with contextlib.suppress(Exception):
                url = hf_hub_url(self._hub_name, CONFIG, revision=self._revision)
                get_hf_file_metadata(url, timeout=PROBE_TIMEOUT_SECONDS)
                self._is_reachable = True
        return self._is_reachable

    def _record_absence(self, file: str) -> None:
        """The client records the hub's own 404 but not a mirror's, which later loads would have to ask for again."""
        if self._can_download():  # A mirror that lacks the whole model says nothing of its files.
            with contextlib.suppress(OSError):
                self._absence_mark(file).parent.mkdir(parents=True, exist_ok=True)
                self._absence_mark(file).touch()

    def _absence_mark(self, file: str) -> Path:
        """It is named after the file's address, since a file that one mirror lacks may still be on the hub."""
        from huggingface_hub import hf_hub_url

        url = hf_hub_url(self._hub_name, file, revision=self._revision)
        return platformdirs.user_cache_path("transformer") / "absent" / hashlib.sha256(url.encode()).hexdigest()

    def _pin_revision(self, found: str) -> Path:
        """A branch may move between two downloads, so the first file's commit becomes the revision."""
        path = Path(found)
        self._snapshot, self._revision = path.parent, path.parent.name
        return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise TransformerError(f"{path}: not valid JSON: {first_line(error)}") from error


def _explain_error(error: Exception, file: str) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return f"is gated. Accept its terms on its page on the hub, and then {TOKEN_HINT}"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the hub has this model, but no such branch, tag or commit of it."
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"no such folder, and no such public model on the hub. If it is private, {TOKEN_HINT}"
    if _http_status(error) in (401, 403):
        return f"is not a folder here, and the hub refuses its {file}. If it is gated or private, {TOKEN_HINT}"
    if isinstance(error, errors.LocalEntryNotFoundError):
        return (
            f"is not a folder here, and its {file} can't be downloaded: the Hugging Face hub "
            "is out of reach or refuses. Check the name and the network."
        )
    return f"{file} can't be downloaded: {first_line(error)}"


def _http_status(error: Exception) -> int | None:
    """Return the HTTP status behind an error of the hub's client, if there is one."""
    from huggingface_hub.errors import HfHubHTTPError

    http_errors = [each for each in (error, error.__cause__) if isinstance(each, HfHubHTTPError)]
    return http_errors[0].response.status_code if http_errors else None
