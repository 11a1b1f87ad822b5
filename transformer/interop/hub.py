"""Finds a model's files in a folder or on the Hugging Face hub. Only data is fetched, never code."""

import re
from collections.abc import Sequence
from pathlib import Path

from transformer.errors import TransformerError, first_line

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


class Repository:
    def __init__(self, name: str) -> None:
        self.name = name
        self._folder = Path(name).expanduser()
        self._is_local = self._folder.is_dir()
        if not self._is_local and (self._folder.exists() or not _HUB_NAME.fullmatch(name)):
            raise TransformerError(f"{name}: no such model folder.")

    def cached(self, file: str) -> Path | None:
        if self._is_local:
            return self._folder / file if (self._folder / file).is_file() else None
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.name, file)
        return Path(found) if isinstance(found, str) else None

    def find(self, file: str) -> Path | None:
        """The file, downloaded if need be, or None if the model has none of that name."""
        if (found := self.cached(file)) or self._is_local:
            return found
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, file))
        except errors.LocalEntryNotFoundError as error:
            # A mirror's plain 404 lacks the header by which the client tells a missing file from a missing hub.
            if isinstance(error.__cause__, errors.HfHubHTTPError) and error.__cause__.response.status_code == 404:
                return None
            raise TransformerError(
                f"{self.name}: is not a folder here, and its {file} can't be downloaded: the Hugging Face hub "
                "is out of reach or refuses. Check the name and the network."
            ) from error
        except errors.EntryNotFoundError:
            return None
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise TransformerError(f"{self.name}: no such folder, and no such open model on the hub.") from error
        except Exception as error:  # The hub's client passes on its HTTP library's errors.
            raise TransformerError(f"{self.name}: {file} can't be downloaded: {first_line(error)}") from error

    def require(self, *choices: str) -> Path:
        """The first of these files that the model has. One that is already here needs no network."""
        for look in (self.cached, self.find):
            for file in choices:
                if found := look(file):
                    return found
        lacks = "has no" if self._is_local else "is not a folder here, and on the hub it has no"
        raise TransformerError(f"{self.name}: {lacks} {' or '.join(choices)}.")

    def optional(self, files: Sequence[str], ask_hub: bool) -> dict[str, Path]:
        return {file: found for file in files if (found := self.find(file) if ask_hub else self.cached(file))}
