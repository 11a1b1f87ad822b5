"""How well the flags of --details mark lines, and what the option costs.

python benchmarks/details.py --input data/newstest2014/test.en --prefix "translate English to German: "

Unrelated sentences are joined in pairs and translated unsplit. Whether one was lost is judged from the texts alone:
by how much of its own translation, made apart, is found in the pair's.
"""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import tyro
from harness import in_turn, ratios, shown, spread, timed

import transformer
from transformer.text.languages import detect_writing_system, join_sentences

FLAGS = ("omission", "untranslated", "numbers_differ")
# A sentence is lost below the first recall, and kept above the second. Between them, a part of it is there.
LOST, KEPT = 0.25, 0.6

Translate = Callable[..., list[transformer.Translation]]


@dataclass(frozen=True)
class Flags:
    input: Path
    """One sentence a line."""
    model: str = "google-t5/t5-small"
    prefix: str | None = None
    beam: int = 4
    lines: int = 1000
    rounds: int = 3
    """Of timing, on a fifth of the lines, and on one line that is made to give a long output."""
    long_tokens: int = 2048
    only: tuple[Literal["flags", "short", "long"], ...] = ("flags", "short", "long")


def recall(own: str, joined: str, other: str) -> float:
    """Of character n-grams, as in chrF. Those that the other sentence's translation accounts for don't count."""
    size = 4 if detect_writing_system([own]) == "spaced" else 1

    def grams(text: str) -> Counter[str]:
        letters = "".join(filter(str.isalnum, text.lower()))
        return Counter(letters[start : start + size] for start in range(len(letters) - size + 1))

    wanted = grams(own) - grams(other)
    return (wanted & (grams(joined) - grams(other))).total() / wanted.total() if wanted else 1.0


def least_recall(first: str, second: str, joined: str) -> float:
    return min(recall(first, joined, second), recall(second, joined, first))


def shuffled_lines(path: Path, count: int) -> list[str]:
    lines = [line.strip() for line in path.read_text("utf-8").splitlines() if line.strip()]
    return random.Random(0).sample(lines, min(count, len(lines)) // 2 * 2)


def report(name: str, flag: str, translations: list[transformer.Translation]) -> None:
    marked = sum(flag in each.flags for each in translations)
    print(f"{flag:15} {marked:4} of {len(translations):4} ({marked / max(len(translations), 1):6.1%}) {name}")


def report_flags(translate: Translate, lines: list[str]) -> None:
    apart = translate(lines, details=True)
    pairs = [join_sentences(pair) for pair in zip(lines[::2], lines[1::2], strict=True)]
    joined = translate(pairs, details=True, split_sentences=False)
    judged = [
        (least_recall(first.text, second.text, both.text), both)
        for first, second, both in zip(apart[::2], apart[1::2], joined, strict=True)
        if "split" not in both.flags
    ]
    report("pairs that lose a sentence", "omission", [both for least, both in judged if least < LOST])
    report("pairs that keep part of one", "omission", [both for least, both in judged if LOST <= least <= KEPT])
    report("pairs that keep both", "omission", [both for least, both in judged if least > KEPT])
    for flag in FLAGS:
        report("ordinary lines", flag, apart)


def report_cost(name: str, work: Translate, rounds: int) -> None:
    passes = [partial(timed, partial(work, details=details)) for details in (True, False)]
    results, _ = (each()[1] for each in passes)  # Each has programs of its own to compile.
    turns = in_turn(dict(zip(("with", "without"), passes, strict=True)), rounds)
    detailed, plain = ([seconds for seconds, _ in each] for each in turns.values())
    tokens = sum(each.output_tokens for each in results)
    print(
        f"{name} ({tokens:,} tokens): {shown(spread(plain), 2)} s, and with details {shown(spread(detailed), 2)} s, "
        f"or {shown(ratios(detailed, plain), 2)} times as long."
    )


def main(flags: Flags) -> None:
    transformer.tune_process()
    translate = partial(transformer.load(flags.model).translate_detailed, prefix=flags.prefix, beam=flags.beam)
    lines = shuffled_lines(flags.input, flags.lines)
    if "flags" in flags.only:
        report_flags(translate, lines)
    if "short" in flags.only and flags.rounds:
        report_cost("Short outputs", partial(translate, lines[::5]), flags.rounds)
    if "long" in flags.only and flags.rounds:
        length = {"min_length": flags.long_tokens, "max_length": flags.long_tokens, "split_sentences": False}
        report_cost("One long output", partial(translate, lines[:1], **length), flags.rounds)


if __name__ == "__main__":
    main(tyro.cli(Flags, description=__doc__))
