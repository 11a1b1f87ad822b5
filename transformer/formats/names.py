"""What the name and the first values of a column say about it, and whether a table's first row is a header."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from transformer.errors import TransformerError
from transformer.terminal import excerpt
from transformer.text.languages import parse_language, same_language

# A positive role is a source's, and a negative one a target's. A name with 1 or -1 is too general to decide alone.
ROLES = {
    **dict.fromkeys(("source", "src", "input", "original", "prompt", "instruction", "question", "query", "user"), 2),
    **dict.fromkeys(("article", "document", "dialogue", "dialog", "context", "passage", "transcript", "msgid"), 2),
    **dict.fromkeys(("text", "sentence", "content", "body", "story", "report"), 1),
    **dict.fromkeys(("target", "tgt", "trg", "output", "translation", "translated", "reference", "ref", "msgstr"), -2),
    **dict.fromkeys(("summary", "highlight", "answer", "response", "completion", "assistant", "reply"), -2),
    **dict.fromkeys(("title", "headline", "abstract", "label"), -1),
}
FILLERS = ("text", "string", "sentence", "sent", "segment", "term", "phrase")  # sourceString is named for its role.
ID_NAMES = ("id", "uid", "uuid", "guid", "key", "index", "idx", "no", "sku", "url", "lang", "language", "locale")
OTHER_NAMES = (
    *("name", "description", "comment", "note", "message", "review", "caption", "category", "item", "product"),
    *("price", "score", "date", "author", "topic", "flag", "system", "attribution", "license"),
)
TRANSLATED_NAMES = {"原文": "source", "译文": "target", "问题": "question", "答案": "answer", "回答": "answer"}
AUTONYMS = ("deutsch", "français", "español", "italiano", "português", "nederlands", "русский", "日本語", "한국어")

WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")
LANGUAGE_TAG = re.compile(r"([a-z]{2,3})(-[a-z]{4})?(-[a-z]{2}|-\d{3})?")
PREFIX_LANGUAGES = re.compile(r"translate (?:from )?(\w+) (?:in)?to (\w+)")
NAME = re.compile(r"#?[^\W\d][\w\-/()#:]*(?:[ .][\w\-/()#]+){0,2}|#")
IDENTIFIER = re.compile(r"[a-z_]\w*", re.ASCII)
# This also matches dates, times and prices, and what programs write for a missing number.
NUMBER = re.compile(
    r"[-+−(#]?[$€£¥]?\d[\d.,:/'-]*+(?:[T ]\d+:[\d:.+Z-]+|e[-+]?\d+)?\s?[%$€£)]?|nan|-?inf|n/a|#\S+[!?]", re.IGNORECASE
)
CODE = re.compile(r"(?=.*?(?:\d|_|://|\w[.@]\w\w))[!-~]+|[a-z]{2,3}[-_][A-Z]\w+")
LABEL = re.compile(r"[A-Za-z-]+")
SENTENCE_END = re.compile(r"[.?!…。？！।؟][\"'”’»)]*$")
MOST = 0.6  # A column has a property if this share of its values has it.

# A label is one of a few words that repeat. An id is any other value that is not language, such as a key or a URL.
Kind = Literal["blank", "number", "id", "label", "text"]


def normalize_name(name: str) -> str:
    return name.strip().casefold().replace("_", "-")


def find_name(name: str, available: Sequence[str], path: str) -> int | None:
    """Return the index of a column. Case is ignored, and a language matches its one regional tag: zh finds zh-CN."""
    wanted, names = normalize_name(name), [normalize_name(other) for other in available]
    matches = [index for index, other in enumerate(names) if other == wanted]
    matches = matches or [index for index, other in enumerate(names) if other.partition("-")[0] == wanted]
    if len(matches) > 1:
        raise ambiguous_column_error(name, [available[index] for index in matches], path)
    return matches[0] if matches else None


def ambiguous_column_error(column: str, candidates: Sequence[str], where: str) -> TransformerError:
    choices = " or ".join(map(excerpt, candidates))
    return TransformerError(f"{where}: --columns {excerpt(column)} could mean {choices}. Be exact, or use numbers.")


def _words(name: str) -> list[str]:
    words = [TRANSLATED_NAMES.get(word, word.casefold()) for word in WORD.findall(name)]
    return [word for word in words if word not in FILLERS] or words


def role(name: str) -> int:
    words = _words(name)
    return ROLES.get(words[0].removesuffix("s"), 0) if len(words) == 1 else 0


def is_language(name: str) -> bool:
    """Whether the name is a language's code or name, as en, text_de, zho_Hant and French are."""
    words = _words(name)
    if not (tag := LANGUAGE_TAG.fullmatch("-".join(words))):
        return 0 < len(words) <= 3 and not _language_names().isdisjoint(words)
    # Most words of three letters are the code of some language, so such a code must have a shorter form or a script.
    return tag[1] in _language_codes() or (len(tag[1]) == 3 and bool(tag[2])) or words[0] in _language_names()


def names_language(name: str, code: str | None) -> bool:
    """Whether the column's name is this language's code, or its name in English."""
    if not (language := parse_language(code) if code else None):
        return False
    words = _words(name)
    return _english_names().get(" ".join(words)) == language.language or same_language("-".join(words), code)


def prompt_languages(prompt: Mapping[str, Any]) -> tuple[str | None, str | None]:
    """Return the two languages that the user gave, or else those of a prefix such as "translate English to German"."""
    match = PREFIX_LANGUAGES.match((prompt.get("prefix") or "").casefold())
    source, target = map(_english_names().get, match.groups()) if match else (None, None)
    return prompt.get("source_language") or source, prompt.get("target_language") or target


@functools.cache
def _english_names() -> dict[str, str]:
    from babel import Locale

    return {name.casefold(): code for code, name in Locale("en").languages.items()}


@functools.cache
def _language_codes() -> frozenset[str]:
    from langcodes.data_dicts import LANGUAGE_ALPHA3, LANGUAGE_ALPHA3_BIBLIOGRAPHIC

    return frozenset({*LANGUAGE_ALPHA3, *LANGUAGE_ALPHA3.values(), *LANGUAGE_ALPHA3_BIBLIOGRAPHIC.values(), "cmn"})


@functools.cache
def _language_names() -> frozenset[str]:
    from babel import Locale

    names = [
        name.casefold() for each in ("en", "zh") for code, name in Locale(each).languages.items() if len(code) == 2
    ]
    return frozenset({*names, *(name.replace("语", "文") for name in names), *AUTONYMS})


def _is_id_name(name: str) -> bool:
    words = _words(name)
    return bool(words) and words[-1] in ID_NAMES


def is_usual_name(name: str) -> bool:
    is_listed = _is_id_name(name) or any(word.removesuffix("s") in OTHER_NAMES for word in _words(name)[-1:])
    return bool(NAME.fullmatch(name)) and (is_listed or bool(role(name)) or is_language(name))


def _mostly(test: Callable[[str], object], values: Sequence[str]) -> bool:
    return bool(values) and sum(1 for value in values if test(value)) >= MOST * len(values)


def is_single_word(value: str) -> bool:
    return value.isascii() and len(value.split()) == 1 and not SENTENCE_END.search(value)


def are_sentences(values: Sequence[str]) -> bool:
    return _mostly(lambda value: len(value.split()) > 3 or SENTENCE_END.search(value), values)


def kind_of(name: str, values: Sequence[str]) -> Kind:
    """`values` are the column's first values that are not blank, stripped."""
    if not values:
        return "blank"
    if _mostly(NUMBER.fullmatch, values):
        return "number"
    if not _mostly(is_single_word, values):
        return "text"
    distinct = set(values)
    is_tag = len(values) > 1 and len(distinct) == 1 and LANGUAGE_TAG.fullmatch(values[0]) and is_language(values[0])
    if _is_id_name(name) or _mostly(CODE.fullmatch, values) or is_tag:
        return "id"
    return "label" if 3 * len(distinct) <= len(values) and _mostly(LABEL.fullmatch, values) else "text"


def is_counter(values: Sequence[str]) -> bool:
    """Whether the values are whole numbers that only rise, as ids and the numbers of rows do."""
    numbers = [(len(value), value) for value in (each.rstrip(".") for each in values) if value.isdecimal()]
    return len(numbers) == len(values) > 1 and numbers == sorted(set(numbers))


def column_values(rows: Sequence[Sequence[str]], index: int) -> list[str]:
    return [value for row in rows if index < len(row) and (value := row[index].strip())]


def header_evidence(cells: Sequence[str], below: Sequence[Sequence[str]], headers_are_usual: bool) -> float:
    """Say how much a row looks like the header of the rows below it: 1 or more is sure, and 0 is not at all.

    A corpus in TSV seldom has a header, and may begin with a title or a term, so it needs more evidence.
    """
    names = {index: name for index, cell in enumerate(cells) if (name := cell.strip())}
    columns = [column_values(below, index) for index in range(len(cells))]
    if len(names) > 1 and list(names.values()) == list(map(str, range(len(names)))):
        return kind_of("", columns[min(names)]) == "text"  # pandas numbers the columns that have no names.
    if not names or not all(len(name) <= 40 and NAME.fullmatch(name) for name in names.values()):
        return 0
    if len({name.casefold() for name in names.values()}) == 1 < len(names):
        return 0  # A glossary may begin with "name" and its translation, "Name".
    usual = [name for name in names.values() if is_usual_name(name)]
    # pandas leaves the first column, which numbers the rows, unnamed.
    heads_numbers = any(_mostly(NUMBER.fullmatch, columns[index]) for index in {0, *names})
    heads_sentences = any(map(are_sentences, columns))
    identifiers = all(map(IDENTIFIER.fullmatch, names.values()))
    telling = [name for name in usual if len(name) > 3]  # Short words, such as "ja" and "no", are codes by chance.
    is_sure = (
        len(usual) > 1
        or (heads_numbers and (bool(usual) or headers_are_usual or is_counter(columns[0])))
        or (bool(telling) and (headers_are_usual or (heads_sentences and (identifiers or is_language(telling[0])))))
        or (identifiers and heads_sentences and (headers_are_usual or "_" in "".join(names.values())))
    )
    return 1 + len(usual) if is_sure else 0.5 if heads_sentences else 0
