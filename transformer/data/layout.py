"""Finds one split of a data set among the files, folders and patterns that a command was given.

Files and folders are labelled by their names, as on the Hugging Face Hub, or by the data set's card.
"""

import fnmatch
import itertools
import os
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from transformer.errors import TransformerError
from transformer.formats.detect import FORMATS
from transformer.formats.lines import InputFile, describe_files, display_name
from transformer.formats.names import WORD, names_language
from transformer.formats.paths import (
    files_in,
    folder_name,
    in_order,
    is_folder,
    is_pattern,
    match_pattern,
    relative_parts,
    without_compression,
)
from transformer.formats.shards import Languages, NeedsLanguages, Shard, are_tables, group_shards, has_side_tags
from transformer.terminal import MAX_EXCERPTS, error_excerpt, escape, excerpts, without_secrets

Split = Literal["train", "validation", "test"]
SPLIT_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "devel", "development", "newsdev"), "validation"),
    **dict.fromkeys(("test", "testing", "tst", "eval", "evaluation", "devtest", "newstest", "heldout"), "test"),
}
SPLIT_FOLDER = re.compile(rf"({'|'.join(SPLIT_WORDS)})[-_]?(set)?\d*", re.IGNORECASE)
CARD = "README.md"
CARD_HEADER = re.compile(r"---\s*\n(.*?)\n---\s*$", re.DOTALL | re.MULTILINE)
NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|citation|changelog|copying|authors|\w+sums)(\.txt)?"
    r"|(dataset_infos?|dataset_dict|state|config|metadata|manifest)\.json"
    r"|.*\.(md|rst|licen[cs]e|readme|py|pyc|ipynb|toml|ya?ml|cff|bib|log|lock|crc|md5|sha\d+|png|jpe?g|gif|svg|pdf|docx|html?)",
    re.IGNORECASE,
)
NUMBERED_SHARD = re.compile(r"(?P<stem>.*\D)\d+-of-(?P<total>\d+)[^/]*$")
DEFAULT_CONFIGURATIONS = ("", "default")


class DataFiles(NamedTuple):
    shards: list[Shard]
    left_out: Sequence[str] = ()  # These files may hold data, but are not of this split or configuration.

    @property
    def files(self) -> tuple[str, ...]:
        return tuple(file for shard in self.shards for file in shard)

    def describe(self) -> list[str]:
        """Say which files are read, unless that is plain from the command."""
        if len(self.shards) == 1 and not self.left_out:
            return []
        names = ["/".join(parts) for parts in relative_parts([*self.files, *self.left_out])]
        read, others = names[: len(self.files)], names[len(self.files) :]
        return [f"Files: {_summary(read)}." + (f" Left out: {_summary(others)}." if others else "")]


def _summary(names: Sequence[str]) -> str:
    """Of a long series of numbered files, only the first and the last are named."""
    parts = []
    for _, group in itertools.groupby(names, lambda name: re.sub(r"\d+", "0", name)):
        series = list(group)
        parts += series if len(series) < 4 else [f"{series[0]} to {posixpath.basename(series[-1])} ({len(series):,})"]
    return ", ".join(map(escape, parts[:MAX_EXCERPTS])) + (f", … ({len(names):,} in all)" * (len(parts) > MAX_EXCERPTS))


class _Labelled(NamedTuple):
    file: str
    split: Split | None
    configuration: str = ""
    where: str = ""  # These arguments name the configuration alone.
    declared: bool = False  # Whether the card lists it. Otherwise a subfolder without splits holds only more shards.


def find_split(
    paths: Sequence[str],
    split: Split,
    encoding: str | None = None,
    languages: Languages = (None, None),
    has_fields: bool = False,
) -> DataFiles:
    """Files that are named one by one are all read, unless they are of several splits.

    `has_fields` tells that the files are known to be tables.
    """
    if _is_one_shard(paths, encoding, has_fields):
        return DataFiles([tuple(paths)])
    files, left_out = _select(paths, split, languages, labelled_only=False)
    return DataFiles(_group(paths, files, encoding, languages, has_fields), left_out)


def find_texts(paths: Sequence[str], split: Split) -> DataFiles:
    """Like `find_split`, for plain text. Each file is a shard."""
    if len(paths) == 1 and _are_files(paths):
        return DataFiles([tuple(paths)])
    files, left_out = _select(paths, split, (None, None), labelled_only=False)
    return DataFiles([(file,) for file in in_order(files)], left_out)


def find_side(paths: Sequence[str], side: int, encoding: str | None, languages: Languages) -> DataFiles:
    """Find a test set's sources (side 0), or its references or a system's output (side 1). Each shard is one file."""
    if len(paths) == 1 and _are_files(paths):
        return DataFiles([tuple(paths)])
    files, left_out = _select(paths, "test", languages, labelled_only=False)
    if any(map(_is_table, files)) or not has_side_tags(files):
        return DataFiles([(file,) for file in in_order(files)], left_out)
    shards = _group(paths, files, encoding, languages, has_fields=False)
    return DataFiles([shard[side:][:1] or shard for shard in shards], left_out)


def validation_beside(paths: Sequence[str], encoding: str | None, languages: Languages, has_fields: bool) -> Shard:
    """Return the files of the validation split that came with this training data, if there is one."""
    files = validation_files(paths, languages)
    if not files or _is_one_shard(paths, encoding, has_fields):
        return ()
    return DataFiles(_group(paths, files, encoding, languages, has_fields)).files


def validation_files(paths: Sequence[str], languages: Languages = (None, None)) -> list[str]:
    """The files that are labelled as the validation split, unless the user chose to train on them."""
    files = _select(paths, "validation", languages, labelled_only=True)[0]
    return files if files and set(files).isdisjoint(_select(paths, "train", languages, labelled_only=False)[0]) else []


def held_out_files(paths: Sequence[str]) -> list[str]:
    """The files that --exclude names. Of a folder that has a validation or a test split, only those count."""
    files = []
    for match in (match for path in paths for match in match_pattern(path)):
        found = _folder_contents(match) if is_folder(match) else [_Labelled(match, None)]
        files += [each.file for each in found if each.split in ("validation", "test")] or [each.file for each in found]
    return list(dict.fromkeys(files))


def _is_one_shard(paths: Sequence[str], encoding: str | None = None, has_fields: bool = False) -> bool:
    """Whether the arguments are one file of pairs, or two aligned files."""
    if len(paths) > 2 or not _are_files(paths):
        return False
    if len(paths) < 2:
        return True
    tables = list(filter(_is_table, paths))
    has_card = bool(tables) and any(NOT_DATA.fullmatch(os.path.basename(path)) for path in paths)
    return not (has_card or (has_fields and len(tables) == 2) or are_tables(paths, encoding))


def _are_files(paths: Sequence[str]) -> bool:
    return not any(is_pattern(path) or is_folder(path) for path in paths)


def _group(
    paths: Sequence[str], files: list[str], encoding: str | None, languages: Languages, has_fields: bool
) -> list[Shard]:
    if len(files) == 1 or (has_fields and all(map(_is_table, files))):
        return [(file,) for file in in_order(files)]
    return group_shards(files, encoding, languages, source_is_first=_are_files(paths))


def _select(
    paths: Sequence[str], split: Split, languages: Languages, labelled_only: bool
) -> tuple[list[str], list[str]]:
    """Return the split's files, and the others. Files without a label may belong to it unless `labelled_only`."""
    matches = [match for path in paths for match in match_pattern(path)]
    folders = set(filter(is_folder, matches))
    data = [each for each in matches if each in folders or not NOT_DATA.fullmatch(os.path.basename(each))] or matches
    labels = dict(zip(data, map(_split_of, relative_parts(data)), strict=True))
    # The arguments may be of several splits, as when a shell expands data/*.
    present = set(labels.values())
    wanted = present if len(present) == 1 else {split} if split in present and split != "train" else {split, None}
    files, everything = list[str](), list[str]()
    for match in matches:
        found = _folder_contents(match) if match in folders else [_Labelled(match, None)]
        everything += [each.file for each in found]
        if match in labels and labels[match] in wanted:
            needs_label = labelled_only and labels[match] != split
            if match in folders:
                files += _from_folder(match, found, split, languages, needs_label)
            elif not needs_label:
                files.append(match)
    if not files and not labelled_only:
        raise _no_split_error(describe_files(paths), split, everything)
    unique = dict.fromkeys(files)
    return list(unique), [file for file in dict.fromkeys(everything) if file not in unique]


def _no_split_error(name: str, split: Split, files: Sequence[str]) -> TransformerError:
    if not files:
        return TransformerError(f"{name}: holds no data files.")
    names = ["/".join(parts) for parts in relative_parts(list(dict.fromkeys(files)))]
    return TransformerError(f"{name}: has no {split} split. Name the files to read, from {excerpts(names)}.")


def _from_folder(
    folder: str, found: list[_Labelled], split: Split, languages: Languages, labelled_only: bool
) -> list[str]:
    labelled = {
        (each.split or "train", each.configuration): each.where for each in found if each.split or each.declared
    }
    if len(labelled) > len({split for split, _ in labelled}):  # Some split occurs in several configurations.
        configuration = _choose_configuration(folder, {name: where for (_, name), where in labelled.items()}, languages)
        found = [each for each in found if each.configuration == configuration]
    files, present = [each.file for each in found if each.split == split], {each.split for each in found}
    if not files and not labelled_only:
        # A folder of one split may serve as another, but mixing training data with the rest needs a name such as test/.
        if len(present) == 1 and (SPLIT_FOLDER.fullmatch(folder_name(folder)) or "train" not in (split, *present)):
            files = [each.file for each in found]
        elif split == "train":
            files = [each.file for each in found if not each.split]
    files = list(filter(_is_table, files)) or files
    stems: dict[str, str] = {}
    for file in files:
        stem = without_compression(file)
        if (other := stems.setdefault(os.path.splitext(stem)[0] if _is_table(file) else stem, file)) != file:
            raise TransformerError(
                f"{display_name(folder)}: {display_name(other)} and {display_name(file)} may hold the same pairs. "
                "Name the files to read, or give a pattern for one format."
            )
    _check_complete(files)
    return files


def _check_complete(files: Sequence[str]) -> None:
    """A download that was interrupted leaves fewer shards than their names count."""
    series = Counter((found["stem"], int(found["total"])) for found in map(NUMBERED_SHARD.match, files) if found)
    for (stem, total), count in series.items():
        if count < total:
            raise TransformerError(
                f"{display_name(stem)}*: only {count:,} of its {total:,} shards are there. "
                "Get the others, or give a pattern in quotes to read only these."
            )


def _choose_configuration(folder: str, configurations: dict[str, str], languages: Languages) -> str:
    codes = list(filter(None, languages))
    for_languages = [
        name
        for name in configurations
        if codes and all(any(names_language(word, code) for word in WORD.findall(name)) for code in codes)
    ]
    if len(chosen := for_languages or [name for name in configurations if name in DEFAULT_CONFIGURATIONS]) == 1:
        return chosen[0]
    choices = chosen or list(configurations)
    raise NeedsLanguages(
        f"{display_name(folder)}: holds {len(choices):,} configurations: {excerpts(choices)}. "
        f"Name the files of one, as in {display_name(configurations[choices[0]])}."
    )


def _folder_contents(folder: str) -> list[_Labelled]:
    """Label the folder's data files. A card may list a file in several configurations."""
    files = files_in(folder)
    parts_of = dict(zip(files, relative_parts(files, folder), strict=True))
    data = [file for file, parts in parts_of.items() if not NOT_DATA.fullmatch(parts[-1])]
    found = []
    card = next((file for file, parts in parts_of.items() if parts == (CARD,)), None)
    for configuration, entries in _declared_files(card).items() if card else ():
        where = " ".join(f"'{folder.rstrip('/')}/{pattern}'" for _, pattern in entries)
        for (name, pattern), file in itertools.product(entries, data):
            if fnmatch.fnmatchcase("/".join(parts_of[file]), pattern.removeprefix("./").replace("**/", "*")):
                split = _split_of([name] if name else parts_of[file])
                found.append(_Labelled(file, split, configuration, where, declared=True))
    if found:
        return found
    for file in data:
        above = list(itertools.takewhile(lambda name: not _split_of([name]), parts_of[file][:-1]))
        configuration = "/".join(name for name in above if name != "data")
        found.append(_Labelled(file, _split_of(parts_of[file]), configuration, "/".join([folder.rstrip("/"), *above])))
    return found


class _DeclaredSplit(msgspec.Struct):
    path: str | list[str]
    split: str = ""


class _Configuration(msgspec.Struct):
    config_name: str = "default"
    data_dir: str = ""
    data_files: str | list[str | _DeclaredSplit] = "*"
    default: bool = False


def _declared_files(card: str) -> dict[str, list[tuple[str, str]]]:
    """Read the `configs` of a card's YAML header. Each configuration gets its patterns, with their splits' names."""
    import yaml

    with InputFile(card).open_bytes() as file:
        header = CARD_HEADER.match(file.read().decode("utf-8-sig", "replace"))
    try:
        fields = yaml.safe_load(header[1]) if header else None
        listed = fields.get("configs") if isinstance(fields, dict) else None
        # Older cards list only the configurations' names.
        configurations = msgspec.convert(listed or [], list[_Configuration | str])
    except (yaml.YAMLError, msgspec.ValidationError) as error:
        raise TransformerError(
            f"{display_name(card)}: its header can't be read ({error_excerpt(error)}). Mend it, or name the data files."
        ) from error
    declared: dict[str, list[tuple[str, str]]] = {}
    for each in configurations:
        if isinstance(each, _Configuration):
            entries = [_DeclaredSplit(entry) if isinstance(entry, str) else entry for entry in _listed(each.data_files)]
            declared["default" if each.default else each.config_name] = [
                (entry.split, posixpath.join(each.data_dir, path)) for entry in entries for path in _listed(entry.path)
            ]
    return declared


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _split_of(parts: Sequence[str]) -> Split | None:
    """A folder such as test/ decides for all that it holds. Otherwise the last word counts, as in unit-test-train."""
    names = [name for name in parts[:-1] if SPLIT_FOLDER.fullmatch(name)][:1] or parts
    words = [word.lower().removesuffix("set") for name in names for word in WORD.findall(name)]
    return next((SPLIT_WORDS[word] for word in reversed(words) if word in SPLIT_WORDS), None)


def _is_table(path: str) -> bool:
    """Arrow counts too, so that its reader can say what to do with it."""
    suffix = os.path.splitext(without_compression(without_secrets(path)))[1].lower()
    return suffix == ".arrow" or bool(suffix in FORMATS and FORMATS[suffix].read)
