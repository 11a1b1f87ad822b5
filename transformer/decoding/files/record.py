"""The hidden file beside an output that says how it was made, so that only the same decode goes on with it."""

import hashlib
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from transformer.atomic import write_json
from transformer.data.lines import canonical_encoding
from transformer.decoding.options import DecodeOptions
from transformer.errors import TransformerError
from transformer.storage.folder import StoredModel
from transformer.terminal import note

if TYPE_CHECKING:
    from transformer.decoding.ready import ReadyModel

VERSION = 2  # Version 1 has no number, and its checksum is of the weights as that release prepared them.
Record = dict[str, Any]
KEPT = "kept"  # As the format, and not as a new field, so that earlier releases refuse to go on with it.
MISREAD = ("min_length", "top_k", "stopping")
LONGEST_NAME = 255 - len("..resume.json.partial")  # In bytes.


def record_path(output: Path) -> Path:
    """Beside the file itself, by whatever link it is named."""
    output = output.resolve()
    spelt = os.fsencode(output.name)
    name = output.name if len(spelt) <= LONGEST_NAME else hashlib.sha256(spelt).hexdigest()
    return output.with_name(f".{name}.resume.json")


def make_record(reading: dict[str, Any], model: "ReadyModel", options: DecodeOptions) -> Record:
    """All that decides the output. `reading` describes the input, and how it is read and written."""
    from transformer.storage.arrays import checksum  # --help needs no JAX.

    described = [checksum(model.placed.unread_params()), model.tokenizer.identity(), model.config, model.usage]
    record = {"version": VERSION, "model": described, "precision": model.precision, **reading, **asdict(options)}
    return _as_json(record)


def write_record(output: Path, record: Record) -> None:
    write_json(record_path(output), record)


def read_record(output: Path) -> Record:
    path = record_path(output)
    try:
        record = json.loads(path.read_bytes())
        weights, tokenizer, config, usage = record["model"]
        record["model"] = [weights, tokenizer, dict(config), dict(usage)]
        record["encoding"] = canonical_encoding(record["encoding"])
        # An option that has been added since the record was written stood at its default then.
        record = _as_json({"version": 1, **asdict(DecodeOptions()), **record})
        known = record["version"] <= VERSION and record["precision"] in ("float32", "bfloat16", "int8")
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise TransformerError(
            f"{output}: can't be resumed without {path.name}, which says how it was made."
        ) from error
    if not known:
        raise TransformerError(f"{output}: was begun by a later release. Upgrade the package to resume it.")
    return record


def check_same(output: Path, before: Record, now: Record, model: StoredModel) -> None:
    unchecked = before["version"] == 1 and before["precision"] == "int8"
    weights, tokenizer, *described = now["model"]
    if before["version"] == 1:
        from transformer.decoding.files.version_1 import first_releases_checksum

        weights = before["model"][0] if unchecked else first_releases_checksum(model.params, before["precision"])
    # A later release may know more about the same model.
    described = [{name: new.get(name) for name in old} for old, new in zip(before["model"][2:], described, strict=True)]
    if before["version"] == 1:
        # That release misread some generation settings. Those that the caller gave must still be the same.
        (_, then), (_, usage) = before["model"][2:], now["model"][2:]
        inherited = [name for name in MISREAD if _inherits(before, then, name) and _inherits(now, usage, name)]
        now, described = now | {name: before[name] for name in inherited}, [described[0], then]
    now = now | {"version": before["version"], "model": [weights, tokenizer, *described]}
    if changed := [name.replace("_", " ") for name in now if before.get(name) != now[name]]:
        raise TransformerError(
            f"{output}: can't be resumed, since these have changed: {', '.join(changed)}. "
            "Restore them, or leave out --resume to start again."
        )
    if unchecked:
        note(f"{output}: an earlier release began it in int8, so whether the weights are the same can't be checked.")


def _inherits(record: Record, usage: Record, option: str) -> bool:
    return record[option] == usage["options"].get(option, getattr(DecodeOptions(), option))


def _as_json(record: Record) -> Record:
    return msgspec.json.decode(msgspec.json.encode(record))
