"""Reads a glossary from any file of pairs."""

from collections import Counter
from collections.abc import Iterable, Sequence

from transformer.data.lines import check_text, display_name
from transformer.data.readers import read_pairs
from transformer.errors import TransformerError
from transformer.terminal import note


def read_glossary(path: str, columns: Sequence[str] | None = None, encoding: str | None = None) -> dict[str, str]:
    try:
        table = read_pairs([path], columns, encoding)
        entries = glossary_entries(table.rows, display_name(path))
    except TransformerError as error:
        raise TransformerError(str(error).replace("--columns", "--glossary-columns")) from error
    for remark in table.remarks(display_name(path)):
        note(remark.replace("--columns", "--glossary-columns"))
    if not entries:
        raise TransformerError(f"{display_name(path)}: holds no term with a translation.")
    return entries


def glossary_entries(pairs: Iterable[Sequence[str]], name: str) -> dict[str, str]:
    """Of several translations for a term, the first is kept. Whatever is left out is counted and shown."""
    entries: dict[str, str] = {}
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for number, pair in enumerate(pairs, 1):
        term, translation = (" ".join(check_text(side, f"{name}: entry {number}").split()) for side in pair)
        if not (term and translation):
            reason = "with a blank side" if term or translation else ""
        else:
            reason = "for a term that has another" if entries.setdefault(term, translation) != translation else ""
        if reason:
            counts[reason] += 1
            examples.setdefault(reason, term or translation)
    for reason, count in counts.items():
        what = "entry" if count == 1 else "entries"
        note(f"Warning: {name}: skipped {count:,} {what} {reason}, such as {examples[reason]!r}.")
    return entries
