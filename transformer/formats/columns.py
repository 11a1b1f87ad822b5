"""Chooses the columns to read from a table: the ones that the user named, or else the ones that clearly hold its text.

Where the choice would be a guess, it is an error that lists the columns.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from transformer.errors import TransformerError
from transformer.formats.lines import MAX_LINE_CHARACTERS, MAX_PLAIN_TEXT_CHARACTERS
from transformer.formats.names import (
    are_sentences,
    find_name,
    is_counter,
    is_language,
    is_single_word,
    kind_of,
    names_language,
    normalize_name,
    role,
)
from transformer.formats.prompts import (
    INSTRUCTION,
    INSTRUCTION_FIELDS,
    Template,
    field_path,
    field_text,
    instruction_prompt,
)
from transformer.terminal import excerpt, excerpts

HEAD_ROWS = 50  # A table's layout is judged from this many rows.


@dataclass(frozen=True)
class ReadOptions:
    """What a reader needs to know besides --columns."""

    template: Template | None = None
    template_is_stored: bool = False
    """A run's own template applies only to a table that has some of its fields."""
    task: str | None = None
    languages: tuple[str | None, str | None] = (None, None)
    """The codes of the source and the target language, which choose among columns that are named for languages."""
    joins_sentences: bool = True
    """Whether a sentence that runs over several cues is one text."""
    whole_records: bool = False
    """Whether the caller uses `Table.record`, so that a reader can't leave out the other columns."""
    plain_text: bool = False
    """Whether the texts are for pre-training. No column is then a source, so the first has no precedence."""

    @property
    def text_limit(self) -> int:
        return MAX_PLAIN_TEXT_CHARACTERS if self.plain_text else MAX_LINE_CHARACTERS

    @property
    def explicit_template(self) -> Template | None:
        return None if self.template_is_stored else self.template

    def refuse_template(self, path: str, kind: str) -> None:
        if self.explicit_template:
            raise TransformerError(f"{path}: {kind} has no fields for --source-template. Leave that flag out.")


NO_OPTIONS = ReadOptions()


class Column(NamedTuple):
    """One text of each row: a field as it is, or a text that is built from several."""

    name: str
    fields: tuple[str, ...]
    build: Callable[[Mapping[str, Any], str], str] | None = None  # It takes a record and its location.


def plain_columns(names: Sequence[str]) -> tuple[Column, ...]:
    return tuple(Column(name, (name,)) for name in names)


def are_numbers(columns: Sequence[str]) -> bool:
    return all(column.isdecimal() for column in columns)


def choose_columns(
    columns: Sequence[str] | None, available: Sequence[str], count: int, path: str, options: ReadOptions = NO_OPTIONS
) -> tuple[str, ...]:
    """Resolve --columns, which holds names or numbers.

    Without it, the file must have no more than two columns, and only one for pre-training.
    """
    if columns is None:
        most, wanted = (1, "one or more") if options.plain_text else (2, count)
        if not count <= len(available) <= most:
            found = f"its text fields are {excerpts(available)}"
            raise TransformerError(f"{path}: {found}. Choose {wanted} with --columns.")
        return tuple(available[:count])
    selected = []
    for column in columns:
        index = int(column) - 1 if column.isdecimal() else find_name(column, available, path)
        if index is None or not 0 <= index < len(available):
            raise no_column_error(column, available, path)
        selected.append(available[index])
    return tuple(selected)


def no_column_error(column: str, available: Sequence[str], path: str) -> TransformerError:
    return TransformerError(f"{path}: has no column {excerpt(column)}. Its text fields are {excerpts(available)}.")


def one_column_error(path: str, found: str = "one column") -> TransformerError:
    return TransformerError(
        f"{path}: has {found}, but pairs need a source and a target. "
        "Give a table of both, or the targets in a second file (--reference, for evaluate)."
    )


class ColumnChooser:
    """Chooses from a sample, which maps each column that may hold text to its first values that are not blank."""

    def __init__(
        self,
        path: str,
        sample: Mapping[str, Sequence[str]],
        pairs: bool,
        options: ReadOptions,
        fields: Sequence[str] = (),
        has_names: bool = True,
        source_is_first: bool = False,
    ) -> None:
        """`fields` are any more that a template may use. A table without names has its columns' numbers as keys."""
        self._path, self._sample, self._pairs, self._options = path, sample, pairs, options
        self._fields, self._has_names = list(dict.fromkeys([*sample, *fields])), has_names
        self._source_is_first = source_is_first

    def choose(self, named: Sequence[str] | None) -> tuple[Column, ...]:
        """`named` holds the fields that --columns gave."""
        template = self._options.template
        if template and not (self._options.template_is_stored and (named or not any(map(self._find, template.fields)))):
            return self._with_target(self._template_column(template), named)
        if named:
            return plain_columns(named)
        if prompt := self._instruction_column():
            return self._with_target(prompt, None)
        source, target = map(self._language_column, self._options.languages)
        if not self._pairs:
            return plain_columns([source or self._source()])
        first, second = (source, target) if source and target and source != target else self._pair()
        is_reversed = source != target and (first == target or second == source)
        return plain_columns([second, first] if is_reversed else [first, second])

    def warnings(self, chosen: Sequence[Column]) -> list[str]:
        """Warn if --columns takes an instruction without the input that belongs to it."""
        used = {normalize_name(name) for column in chosen for name in column.fields}
        unused = [name for name, values in self._sample.items() if values and normalize_name(name) == "input"]
        if INSTRUCTION not in used or "input" in used or not unused or self._options.template:
            return []
        return [
            f"{self._path} has a field {unused[0]}, which is not read. Without --columns, it joins the instruction."
        ]

    def _find(self, field: str) -> list[str] | None:
        """Return the keys that lead to a template's field, the first as the file spells it."""
        for first, *rest in ([field], field_path(field)):
            if first in self._fields:
                return [first, *rest]
            if first.isdecimal() and 0 < int(first) <= len(self._sample):
                return [self._fields[int(first) - 1], *rest]
            if matches := [name for name in self._fields if normalize_name(name) == normalize_name(first)]:
                return [matches[0], *rest]
        return None

    def _template_column(self, template: Template) -> Column:
        paths = {field: path for field in template.fields if (path := self._find(field))}
        if missing := [field for field in template.fields if field not in paths]:
            owner = "the model's template" if self._options.template_is_stored else "--source-template"
            raise TransformerError(
                f"{self._path}: has no field {excerpt(missing[0])}, which {owner} needs. "
                f"Its fields are {excerpts(self._fields)}."
            )

        def build(record: Mapping[str, Any], where: str) -> str:
            values = {field: field_text(record, path, where) for field, path in paths.items()}
            return template.fill(values) if any(map(str.strip, values.values())) else ""

        return Column(" + ".join(paths), tuple(path[0] for path in paths.values()), build)

    def _instruction_column(self) -> Column | None:
        names = {normalize_name(name): name for name in self._fields}
        fields = tuple(names[name] for name in INSTRUCTION_FIELDS if name in names)
        if INSTRUCTION not in names or not (len(fields) > 1 or any(role(name) < -1 for name in names)):
            return None
        return Column(" + ".join(fields), fields, instruction_prompt)

    def _with_target(self, source: Column, named: Sequence[str] | None) -> tuple[Column, ...]:
        sources = (named or [])[: -1 if self._pairs else None]
        if unused := [name for name in sources if name not in source.fields]:
            raise TransformerError(
                f"{self._path}: the template builds the source, so --columns can't name {excerpt(unused[0])} as one."
            )
        if not self._pairs:
            return (source,)
        others = [name for name in self._sample if name not in source.fields]
        targets = named[-1:] if named else _usual_targets(others) or self._text_columns(others, 1)
        if not targets:
            raise TransformerError(f"{self._path}: has no field for the target, besides {excerpt(source.name)}.")
        if len(targets) > 1:
            raise TransformerError(
                f"{self._path}: its target could be any of {excerpts(targets)}. Choose one, with "
                f"--source-template and --columns {excerpt(source.fields[0])} {excerpt(targets[0])}."
            )
        return source, *plain_columns(targets)

    def _language_column(self, code: str | None) -> str | None:
        found = [name for name in self._sample if names_language(name, code) and self._kind(name) in ("text", "blank")]
        return found[0] if len(found) == 1 else None

    def _kind(self, name: str) -> str:
        return kind_of(name, self._sample[name])

    def _text_columns(self, names: Sequence[str], needed: int) -> list[str]:
        """Columns of labels count only if there are too few others, and blank ones last."""
        for kinds in (("text",), ("text", "label"), ("text", "label", "blank")):
            if len(found := [name for name in names if self._kind(name) in kinds]) >= needed:
                break
        return found

    def _source(self) -> str:
        texts = self._text_columns(list(self._sample), 1) or [name for name in self._sample if self._kind(name) == "id"]
        takes_first = self._source_is_first and not self._options.plain_text
        if len(self._sample) == 1 or len(texts) == 1 or (texts and takes_first):
            return (texts or list(self._sample))[0]
        sources, others = [name for name in texts if role(name) > 0], [name for name in texts if role(name) <= 0]
        # Other prose beside the source, such as a title, may need translating too. A data set's target doesn't.
        is_data_set = any(role(name) < -1 for name in self._sample) or self._options.task == "summarize"
        skips_target = is_data_set and not self._options.plain_text  # For pre-training, a target is text too.
        has_other_prose = not all(is_single_word(text) for name in others for text in self._sample[name])
        if len(sources) == 1 and (skips_target or not has_other_prose):
            return sources[0]
        advice = "Choose one or more with --columns"
        advice += "." if self._options.plain_text else ", or join them with --source-template."
        plain = "" if self._has_names else " If each line is one text, end the file's name in .txt."
        raise self._choice_error(texts, advice + plain)

    def _pair(self) -> Sequence[str]:
        names = list(self._sample)
        if len(names) < 2:
            raise one_column_error(
                self._path, f"one text field ({excerpts(names)})" if self._has_names else "one column"
            )
        if pair := self._pair_by_name() if self._has_names else self._first_two():
            return pair
        texts = self._text_columns(names, 2)
        if len(texts) < 2:
            found = "only one holds" if texts else "none holds"
            raise TransformerError(
                f"{self._path}: its columns are {self._describe(names)}, and {found} text. "
                "Pairs need a source and a target. To read numbers or ids as one of them, give --columns."
            )
        if len(texts) > 2:
            raise self._choice_error(texts, "Choose 2 with --columns, or join some with --source-template.")
        first, second = map(role, texts)
        if first != second and (first * second < 0 or 2 in (abs(first), abs(second))):
            return sorted(texts, key=role, reverse=True)
        if self._options.task == "summarize" and self._has_names and not any(map(is_language, texts)):
            return sorted(texts, key=lambda name: -fmean(map(len, self._sample[name] or [""])))
        return texts

    def _pair_by_name(self) -> Sequence[str] | None:
        # `source` may say where a text is from, and `id` is also the code of Indonesian.
        prose = [name for name in self._sample if self._kind(name) in ("text", "blank")]
        usable = [name for name in self._sample if name in prose or normalize_name(name) not in ("id", "no", "source")]
        languages = [name for name in usable if not role(name) and is_language(name)]
        if len(languages) > 1:
            return languages if len(languages) == 2 else None
        sources, targets = [name for name in usable if role(name) > 0], _usual_targets(usable)
        return [*sources, *targets] if len(sources) == len(targets) == 1 else None

    def _first_two(self) -> Sequence[str] | None:
        """Without a header, the pair comes first. In a corpus of two columns, a side may be numbers, as for sums."""
        names = list(self._sample)
        kinds = [self._kind(name) for name in names]
        if len(names) == 2 and self._source_is_first:
            first, second = self._sample.values()
            return None if is_counter(first) and are_sentences(second) else names
        is_indented = kinds[0] == "blank" and kinds.count("text") > 1
        return None if is_indented or {"number", "id"} & set(kinds[:2]) else names[:2]

    def _choice_error(self, texts: Sequence[str], advice: str) -> TransformerError:
        found = f"its text fields are {self._describe(texts)}" if texts else "no column holds text"
        return TransformerError(f"{self._path}: {found}. {advice}")

    def _describe(self, names: Sequence[str]) -> str:
        """A column without a name is shown with its first value."""
        return excerpts(
            names if self._has_names else [f"{name} ({''.join(self._sample[name][:1])[:30]})" for name in names]
        )


def _usual_targets(names: Sequence[str]) -> list[str]:
    lowest = min(map(role, names), default=0)
    return [name for name in names if role(name) == lowest < 0]
