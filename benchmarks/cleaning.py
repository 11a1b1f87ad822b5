"""Plants noise of each kind in real corpora, and counts what `transformer clean` catches and keeps."""

import random
import re
import subprocess
import sys
import tempfile
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

import polib
import tyro
from harness import write_results

from transformer.data.corpus import Pair
from transformer.formats.detect import read_pairs

Name = Literal["tatoeba", "multi30k", "tokenized", "kyoto"]
FILES = {
    "tatoeba": (["tatoeba_en_zh/train.tsv.gz"], ["tatoeba_en_zh/test.tsv"]),
    "multi30k": (["multi30k/train.en.gz", "multi30k/train.de.gz"], ["multi30k/test2016.en", "multi30k/test2016.de"]),
    # What the Multi30k recipe's model translates.
    "tokenized": (
        ["multi30k/tokenized/train.en.gz", "multi30k/tokenized/train.de.gz"],
        ["multi30k/tokenized/test2016.en", "multi30k/tokenized/test2016.de"],
    ),
    "kyoto": (["kyoto/train"], ["kyoto/test.jsonl"]),
}
# For each side, the wrong languages in its own script and in others.
WRONG = {
    "en": (("de", "fr", "es", "nl"), ("zh", "ru")),
    "de": (("en", "fr", "es", "nl"), ("zh", "ru")),
    "zh": (("ja",), ("en", "de", "ru")),
    "ja": (("zh",), ("en", "de", "ru")),
}
SIDES = {"tatoeba": ("en", "zh"), "multi30k": ("en", "de"), "tokenized": ("en", "de"), "kyoto": ("ja", "en")}
COLUMNS = ("1", "2")  # Numbers say that the first row is a pair, even if it looks like a header.
LOCALES = Path("/usr/share/locale")


def read(data: Path, names: list[str]) -> list[Pair]:
    if (data / names[0]).is_dir():
        return [pair for shard in sorted((data / names[0]).iterdir()) for pair in read(shard.parent, [shard.name])]
    rows = read_pairs([str(data / name) for name in names]).rows
    return [tuple(re.sub(r"[\t\r\n]", " ", text) for text in row) for row in rows if all(map(str.strip, row))]


def redundant(pairs: list[Pair], test: list[Pair]) -> set[Pair]:
    """The corpus's own copies, near-duplicates and test sentences, which it is right to reject."""

    def key(text: str) -> str:
        return re.sub(r"\W", "", unicodedata.normalize("NFKC", text).casefold())

    test_keys, firsts, found = {key(text) for pair in test for text in pair}, {}, set()
    for pair in pairs:
        keys = key(pair[0]), key(pair[1])
        if keys[0] == keys[1] or test_keys.intersection(keys) or firsts.setdefault(keys, pair) != pair:
            found.add(pair)
    return found


def sentences(data: Path, locales: Path) -> dict[str, list[str]]:
    """By language. Those that the corpora lack come from the messages of the programs that are installed."""
    tatoeba, multi30k = read(data, FILES["tatoeba"][0]), read(data, FILES["multi30k"][0])
    found = {"en": [en for en, _ in tatoeba + multi30k], "de": [de for _, de in multi30k]}
    found["zh"] = [zh for _, zh in tatoeba]
    for language in ("fr", "es", "nl", "ru", "ja"):
        catalogues = sorted(locales.glob(f"{language}/LC_MESSAGES/[a-g]*.mo"))
        texts = {entry.msgstr for path in catalogues for entry in polib.mofile(path) if entry.msgstr != entry.msgid}
        found[language] = sorted(text for text in texts if re.fullmatch(r"[^%\n\t\r<_=/-]{12,150}[.。]", text))
        if not found[language]:
            sys.exit(f"{locales} has no messages in {language}. Give another folder as --locales.")
    return found


def planted(data: Path, name: Name, share: float, misaligned: bool, locales: Path, seed: int) -> list[tuple[Pair, str]]:
    """The good pairs and then the noise, each with its kind. The kinds have equal parts of the `share` of noise."""
    chance, foreign = random.Random(seed), sentences(data, locales)
    good, test = list(dict.fromkeys(read(data, FILES[name][0]))), read(data, FILES[name][1])

    def with_side(pair: Pair, side: int, text: str) -> Pair:
        return (text, pair[1]) if side == 0 else (pair[0], text)

    def in_another(languages: tuple[str, ...], side: int) -> Callable[[Pair], Pair]:
        def change(pair: Pair) -> Pair:
            # Of about the same size, so that its length doesn't give it away.
            texts, size = chance.choices(foreign[chance.choice(languages)], k=30), len(pair[side].encode())
            return with_side(pair, side, min(texts, key=lambda text: abs(len(text.encode()) - size)))

        return change

    def cut(pair: Pair, side: int) -> Pair:
        return with_side(pair, side, pair[side][: max(len(pair[side]) // 4, 1)])

    def run_on(pair: Pair, side: int) -> Pair:
        return with_side(pair, side, " ".join(each[side] for each in [pair, *chance.sample(good, 3)]))

    def from_test(pair: Pair, side: int) -> Pair:
        return with_side(pair, side, chance.choice(test)[side])

    kinds: dict[str, Callable[[Pair], Pair]] = {
        "duplicate": lambda pair: pair,
        "copied source": lambda pair: (pair[0], pair[0]),
        "swapped sides": lambda pair: pair[::-1],
        "a side cut to a quarter": lambda pair: cut(pair, chance.randrange(2)),
        "a side with three more sentences": lambda pair: run_on(pair, chance.randrange(2)),
        "overlap with the test set": lambda pair: from_test(pair, chance.randrange(2)),
    }
    for side, (side_name, language) in enumerate(zip(("source", "target"), SIDES[name], strict=True)):
        kinds[f"{side_name} in another language"] = in_another(WRONG[language][0], side)
        kinds[f"{side_name} in another script"] = in_another(WRONG[language][1], side)
    if misaligned:
        kinds["misaligned"] = lambda pair: (pair[0], chance.choice(good)[1])
    count = round(len(good) * share / (1 - share) / len(kinds))
    noise = [(change(pair), kind) for kind, change in kinds.items() for pair in chance.sample(good, count)]
    return [(pair, "good") for pair in good] + noise


def write_pairs(path: Path, pairs: Iterable[Pair]) -> None:
    path.write_text("".join("\t".join(pair) + "\n" for pair in pairs), encoding="utf-8")


def rates(
    data: Path,
    corpora: tuple[Name, ...] = ("tatoeba", "multi30k", "kyoto"),
    share: float = 1 / 3,
    model: Path | None = None,
    locales: Path = LOCALES,
    seed: int = 0,
    json: Path | None = None,
) -> None:
    """`data` holds tatoeba_en_zh/, multi30k/ and kyoto/. With a `model`, misaligned pairs are planted too."""
    results = {}
    for name in corpora:
        rows = planted(data, name, share, model is not None, locales, seed)
        with tempfile.TemporaryDirectory() as scratch:
            noisy, kept = Path(scratch, "noisy.tsv"), Path(scratch, "kept.tsv")
            write_pairs(noisy, (pair for pair, _ in rows))
            command = [sys.executable, "-m", "transformer", "clean", "--input", noisy, "--output", kept]
            command += ["--columns", *COLUMNS]
            command += ["--exclude", *(data / each for each in FILES[name][1]), *(["--model", model] if model else [])]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            left = Counter(read_pairs([str(kept)], COLUMNS).rows)
        outcomes = defaultdict(list)
        uncounted = redundant([pair for pair, kind in rows if kind == "good"], read(data, FILES[name][1]))
        for pair, kind in rows:
            if kind != "good" or pair not in uncounted:
                outcomes[kind].append((left[pair] > 0) == (kind == "good"))
            left[pair] -= 1
        results[name] = {kind: sum(right) / len(right) for kind, right in outcomes.items()}
        print(f"{name}: {len(rows):,} pairs, {share:.0%} noise")
        for kind, rate in results[name].items():
            print(f"  {kind:34}{rate:7.1%} {'kept' if kind == 'good' else 'caught'}")
    write_results(json, results)


def write(
    data: Path,
    output: Path,
    corpus: Name = "tatoeba",
    share: float = 1 / 3,
    misaligned: bool = False,
    locales: Path = LOCALES,
    seed: int = 0,
) -> None:
    """Write a shuffled corpus with this share of noise, to train on. None of it comes from the test set."""
    rows = planted(data, corpus, share * 2 / (1 + share), misaligned, locales, seed)
    good = [pair for pair, kind in rows if kind == "good"]
    noise = [pair for pair, kind in rows if kind not in ("good", "overlap with the test set")]
    chance = random.Random(seed)
    pairs = good + chance.sample(noise, round(len(good) * share / (1 - share)))
    chance.shuffle(pairs)
    write_pairs(output, pairs)
    print(f"{output}: {len(good):,} good pairs, and {len(pairs) - len(good):,} of noise")


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"rates": rates, "write": write}, description=__doc__)
