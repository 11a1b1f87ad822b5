"""Infers from a sample of pairs whether a corpus teaches a model to translate, to summarise, or something else."""

import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import regex

from transformer.data.corpus import Pair
from transformer.text.languages import UNSPACED, same_language
from transformer.text.sentences import base_language, split_sentences

if TYPE_CHECKING:
    from transformer.decoding.options import Task

SAMPLE_PAIRS = 500
EXAMINED_CHARACTERS = 200  # The start of a text is enough to show its language.
# These match the names of the source's column and the target's, joined by an arrow.
PROMPT_COLUMNS = re.compile(
    r"\binstruction\b.*→|^user→assistant$|^question→answer$|^prompt→(completion|response)$", re.IGNORECASE
)
SUMMARY_COLUMN = re.compile(r"→.*(summary|highlights|abstract|headline|tl;?dr)", re.IGNORECASE)

# An instruction begins with its verb. These are matched at the start of a prefix, in lower case.
_POLITE = r"\W*(?:(?:task|instruction): *)?(?:(?:can|could) you )?(?:please,? |请)?"
_TRANSLATE = rf"{_POLITE}(?:(?:translate|übersetze|traduire|traduis|traduisez|traduce)(?![a-z])|(?:[将把].*)?翻译)"
_SUMMARIZE = (
    rf"{_POLITE}(?:(?:briefly )?summari[sz]e(?![a-z])|(?:summary|tl;?dr)\W*$|总结|摘要"
    r"|(?:write|give|generate|provide|create|produce) (?:[\w-]+ ){0,4}summary\b)"
)
# Translating to or from code, or also summarising, needs the whole text at once.
_NOT_ONLY_TRANSLATION = (
    r"(?<![a-z])(?:sql|sparql|cypher|graphql|json|regex|code|python|java|javascript|bash|latex|summari[sz]e)(?![a-z])"
)

# Lengths are in letters. A Chinese, Japanese or Korean character says about as much as three of them.
WIDE_CHARACTER = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}]")
DOCUMENT_LENGTH, LABEL_LENGTH = 300, 20
SUMMARY_SHARE = 0.5  # Summaries have under this share of their sources' length.
MAX_TRANSLATION_RATIO = 3  # Neither side of a translated corpus is this many times as long as the other.
PARAGRAPH_SHARE = 0.3  # Corpora of sentences have up to about 0.15 of sources with several sentences.

WORD = regex.compile(rf"[{UNSPACED}]|[[\p{{L}}\p{{M}}]--[{UNSPACED}]]+", regex.V1)
# Over this many pairs, unrelated languages share few words, and translations have about the length of their sources.
MIN_PAIRS_TO_COMPARE, MAX_SHARED_WORDS, MIN_CORRELATION = 100, 0.15, 0.7
LANGUAGE_GROUPS = {"yue": "zh", "wuu": "zh", "pcm": "en"}  # The identifier confuses these on little text.
VOCABULARY_WORDS = 200


class InferredTask(NamedTuple):
    task: "Task"
    reason: str  # It is worded to follow "since".


def task_of_prefix(prefix: str) -> "Task | None":
    """Only a prefix that begins with the instruction counts, and not one that merely has the word somewhere."""
    prefix = prefix.lower()
    if prefix and re.match(_TRANSLATE, prefix):
        return "generate" if re.search(_NOT_ONLY_TRANSLATION, prefix) else "translate"
    return "summarize" if prefix and re.match(_SUMMARIZE, prefix) else None


def task_of_pairs(
    pairs: Sequence[Pair],
    languages: tuple[str | None, str | None] = (None, None),
    columns: Sequence[str] = (),
    initial_task: "Task | None" = None,
) -> InferredTask:
    """`languages` are those that the user named, and `initial_task` is that of the model to fine-tune.

    In doubt the task is `generate`, which leaves text as it is.
    """
    if are_prompts(columns):
        return InferredTask("generate", "the sources are instructions or questions")
    sources, targets = (list(map(_length, side)) for side in zip(*pairs, strict=True))
    source_length, target_length = statistics.median(sources), statistics.median(targets)
    ratio = target_length / source_length
    are_named = all(languages)
    changes_language = are_named and not same_language(*languages)
    if ratio < SUMMARY_SHARE:
        has_documents = source_length >= DOCUMENT_LENGTH or (initial_task == "summarize" and not changes_language)
        if SUMMARY_COLUMN.search("→".join(columns)) or (has_documents and target_length > LABEL_LENGTH):
            return InferredTask("summarize", "the targets look like summaries")
    if changes_language:
        return InferredTask("translate", "the two languages differ")
    if initial_task != "translate" and max(ratio, 1 / ratio) > MAX_TRANSLATION_RATIO:
        return InferredTask("generate", "one side is much longer than the other")
    if not are_named and _languages_differ(pairs, sources, targets):
        return InferredTask("translate", "the two sides are in different languages")
    return InferredTask("generate", "the two sides are not in different languages")


def are_prompts(columns: Sequence[str]) -> bool:
    return PROMPT_COLUMNS.search("→".join(columns)) is not None


def are_paragraphs(sources: Sequence[str], language: str | None) -> bool:
    splitter_language = base_language(language or "en")
    several = sum(len(split_sentences(source, splitter_language)) > 1 for source in sources)
    return several > PARAGRAPH_SHARE * len(sources)


def has_two_languages(pieces: Sequence[str]) -> bool:
    """Whether one of our vocabularies was learnt from two languages. Its most frequent words come first."""
    scripts = Counter(_script(piece.strip()[0]) for piece in pieces if piece.strip().isalpha())
    if _second_count(scripts) > scripts.total() / 5:
        return True
    words = [piece + " " for piece in pieces if piece[:1] == " " and len(piece) > 5 and piece[1:].isalpha()]
    # Single words are often misjudged, but no wrong language gets a tenth of them.
    return _second_count(Counter(map(_identify, words[:VOCABULARY_WORDS]))) > VOCABULARY_WORDS / 10


def _length(text: str) -> int:
    return len(text) + 2 * len(WIDE_CHARACTER.findall(text))


def _languages_differ(pairs: Sequence[Pair], source_lengths: list[int], target_lengths: list[int]) -> bool:
    """The first two checks are quick, and also work for languages that the identifier doesn't know."""
    texts = [" ".join(text[:EXAMINED_CHARACTERS] for text in side) for side in zip(*pairs, strict=True)]
    source, target = words = [Counter(WORD.findall(text.lower())) for text in texts]
    if not (source and target):
        return False
    if len(set(map(_main_script, words))) > 1:
        return True
    if len(pairs) >= MIN_PAIRS_TO_COMPARE and np.ptp([source_lengths, target_lengths], axis=1).all():
        totals = source.total(), target.total()
        shared = sum(min(count / totals[0], target[word] / totals[1]) for word, count in source.items())
        if shared < MAX_SHARED_WORDS and np.corrcoef(source_lengths, target_lengths)[0, 1] > MIN_CORRELATION:
            return True
    # The identifier names some language for any text, even for a list of single letters.
    has_words = all(max(map(len, side)) > 1 or _main_script(side) != "LATIN" for side in words)
    return has_words and len(set(map(_identify, texts))) > 1


def _main_script(words: Counter[str]) -> str:
    return Counter(_script(word[0]) for word in words.elements()).most_common(1)[0][0]


def _script(letter: str) -> str:
    script = unicodedata.name(letter, "CJK").partition(" ")[0]
    return "CJK" if "GANA" in script or "KANA" in script else script


def _second_count(counts: Counter[str]) -> int:
    return max(sorted(counts.values())[:-1], default=0)


def _identify(text: str) -> str:
    import py3langid  # Its model takes most of a second to load.

    language = py3langid.classify(text)[0]
    return LANGUAGE_GROUPS.get(language, language)
