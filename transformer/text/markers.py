"""Finds the markers that only their context tells from ordinary text, such as `$1`, `:name` and a menu's `&`.

A translation has another context, so unlike placeholders, they can't be found again in it.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from transformer.text.languages import HAN_OR_KANA, is_letter
from transformer.text.placeholders import Placeholder, blank_out, find_placeholders

MAX_LABEL_WORDS = 12
MIN_WORD_LETTERS = 3  # Nearly any shorter string is a token of its own.

# Any other name with a full stop in it may be two words that lack a space.
_DOMAINS = "com|org|net|edu|gov|info|io|dev|ai|eu|uk|de|fr|ch|nl|cn|jp|ru"
_EXTENSIONS = "txt|md|pdf|docx?|xlsx?|csv|tsv|jsonl?|xml|html?|ya?ml|toml|ini|log|png|jpe?g|svg|zip|gz|exe|py|js|sh"
_MARKER = re.compile(
    r"(?<![\w:)\]])(?<!\w[\"'’”]):[A-Za-z_][A-Za-z_\d]+(?::(?!\S))?"  # Laravel has :name, and chats have :smile:.
    r"|(?<![^\s(\[\"'“‘])(?:(?:~|\.\.?)|/[A-Za-z_.-][\w.-]*)(?:/[\w.-]+)+/?(?<!\.)"  # This is a Unix path.
    r"|(?<![^\s(\[\"'“‘])--[a-z][a-z\d]*(?:-[a-z\d]+)*\b(?!.{0,80}\w--)"  # A command's option isn't a pair of dashes.
    rf"|(?<![A-Za-z\d_.-])(?:[A-Za-z\d_-]++\.)+(?:{_DOMAINS}|{_EXTENSIONS})(?![A-Za-z\d])(?:/[!-~]*[A-Za-z\d/])?"
    r"|(?<![^\s(])@[A-Za-z][A-Za-z\d_]+"  # This is a user's name in a chat.
    r"|(?<![A-Za-z\d_])_*[A-Za-z][A-Za-z\d]*(?:_+[A-Za-z\d]+)+(?![A-Za-z\d_])"  # This is a name in snake_case.
    r"|&&"  # In a label, this is a literal ampersand.
)
# Laravel and Vue put a bar between a message's plural forms. After other scripts, it may be a full stop.
_BAR = re.compile(r"(?<=[^\s|\u0900-\u0dff]) ?\| ?(?:\[[\d*]+, ?[\d*]+\] ?)?(?=[^\s|])")
_ESCAPED_APOSTROPHE = re.compile(r"\\'|&(?:apos|rsquo|#0*39|#x0*27|#8217);")
_NUMBERED = re.compile(r"(?<![A-Z$])\$[1-9](?![.,]?\d|[A-Za-z])")
_CLEAR_PRICE = re.compile(r"\$ \d|\$\d(?:[.,]?\d|[A-Za-z])|[A-Z]\$\d")
_BEFORE_PRICE = re.compile(
    r"(?i)\b(?:costs?|pa(?:ys?|id)|worth|only|just|spen[dt]|price[sd]?|fees?|charges?|earns?|than|least|extra|an?) $"
)
_AFTER_PRICE = re.compile(r"(?i)[ -](?:[mb]illion|trillion|thousand|bn|each|per|an? (?:hour|day|week|month|year))\b")
_MNEMONIC = re.compile(r"(?<![^\W_])(?P<before>[^\W_]*)(?<![&_])(?P<marker>[&_])(?P<after>[^\W\d_][^\W_]*)")
_SUFFIX = re.compile(r" ?[(（](?P<marker>[&_])(?P<after>[A-Za-z])[)）]")  # Chinese and Japanese write 打开(&O).
_NO_ALPHABET = re.compile(f"[{HAN_OR_KANA}가-힣]")


def find_markers(text: str) -> list[Placeholder]:
    """Return the markers in text order. The text's placeholders must be blanked out."""
    numbered = [match for match in _NUMBERED.finditer(text) if not _AFTER_PRICE.match(text, match.end())]
    # A price that is taken for a marker is only copied, but a marker that is taken for a price is lost.
    if not {"$1", "$2"} <= {match[0] for match in numbered}:
        among_prices = _CLEAR_PRICE.search(text) is not None
        numbered = [
            match
            for match in numbered
            if (match[0] == "$1" or not among_prices)
            and not _BEFORE_PRICE.search(text, max(match.start() - 10, 0), match.start())
        ]
    words = [Placeholder(*match.span(), match[0]) for match in (*numbered, *_MARKER.finditer(text))]
    return sorted(words + [Placeholder(*match.span(), match[0], "break") for match in _BAR.finditer(text)])


def unescape_apostrophes(text: str, placeholders: Sequence[Placeholder]) -> tuple[str, str]:
    """Make the escaped apostrophes inside words plain, since a translation has others. Also return their escape."""
    escape = ""
    for span in reversed(placeholders):
        is_inside = text[span.start - 1 : span.start].isalpha() and text[span.end : span.end + 1].isalpha()
        if is_inside and _ESCAPED_APOSTROPHE.fullmatch(span.text):
            text, escape = f"{text[: span.start]}'{text[span.end :]}", span.text
    return text, escape


def escape_apostrophes(translation: str, escape: str) -> str:
    blanked = blank_out(translation, find_placeholders(translation))
    return "".join(escape if seen == "'" else each for each, seen in zip(translation, blanked, strict=True))


class Mnemonic(NamedTuple):
    """The marker of a label's access key, which is `_` in GTK and `&` in Qt and Windows, and the letter after it."""

    marker: str
    letter: str

    def put_on(self, translation: str) -> str:
        """Mark the same letter if the translation has it, and otherwise its first. A word's start is best."""
        text = blank_out(translation, find_placeholders(translation))
        text = blank_out(text, find_markers(text))
        letters = [index for index, each in enumerate(text) if each.isalpha() and not _NO_ALPHABET.match(each)]
        same = [index for index in letters if text[index].lower() == self.letter.lower()]
        if not same and (not letters or _NO_ALPHABET.search(text)):
            label = translation.rstrip(".。…:： ")
            return f"{label}({self.marker}{self.letter.upper()}){translation[len(label) :]}"
        best = min(same or letters, key=lambda index: (not text[index].isascii(), is_letter(text[index - 1 : index])))
        return translation[:best] + self.marker + translation[best:]


def remove_mnemonic(text: str, blanked: str, is_word: Callable[[str], bool]) -> tuple[str, Mnemonic | None]:
    """Take the marker out of a label. `blanked` is the text without its placeholders."""
    if suffix := _SUFFIX.search(blanked):
        return text[: suffix.start()] + text[suffix.end() :], Mnemonic(suffix["marker"], suffix["after"])
    # Two underscores are emphasis or a name in code. A doubled marker stands for the character itself.
    has_underscores = blanked.replace("__", "").count("_") > 1
    found = [
        match
        for match in _MNEMONIC.finditer(blanked)
        if not (match["marker"] == "_" and has_underscores) and _is_mnemonic(match, is_word)
    ]
    if len(found) != 1:
        return text, None
    start = found[0].start("marker")
    return text[:start] + text[start + 1 :], Mnemonic(text[start], text[start + 1])


def _is_mnemonic(match: re.Match[str], is_word: Callable[[str], bool]) -> bool:
    """Whether the marker is inside one word, as in E_xit, and not between two, as in user_name or R&D."""
    before, after, text = match["before"], match["after"], match.string
    word = before + after
    if text[match.start() - 1 : match.start()] in tuple("./=?_") or re.match(r"[.(=]\w|\(\)", text[match.end() :][:2]):
        return False
    if not before and word[0].isupper() and not word.isupper():
        return True
    is_sentence = text.endswith(".") and not text.endswith("..")
    if is_sentence or len(text.split()) > MAX_LABEL_WORDS:
        return False
    is_known = is_word(word.lower()) or is_word(word.lower().removesuffix("s"))
    if not before:
        return is_known or word.isupper() or match["marker"] == "&"
    are_two_words = all(len(part) >= MIN_WORD_LETTERS and is_word(part.lower()) for part in (before, after))
    if word.istitle():
        return is_known or not are_two_words
    return word == "OK" or (is_known and not are_two_words and (word.islower() or len(word) > MIN_WORD_LETTERS))
