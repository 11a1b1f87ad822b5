"""What the decoding benchmarks translate, and with which model."""

import json
from dataclasses import dataclass
from pathlib import Path

import sacrebleu

from transformer.formats.lines import read_lines

T5_SMALL = "google-t5/t5-small"
BARTS = {"bart-base": "facebook/bart-base", "bart-large-cnn": "facebook/bart-large-cnn"}
SHORT_NAMES = {"t5-small": T5_SMALL, "flan-t5-base": "google/flan-t5-base"} | BARTS
T5_PREFIX = "translate English to German: "
ARTICLE_WORDS = 200


@dataclass(frozen=True)
class Subject:
    model: str  # A T5 or BART on the hub, or the folder of one of our runs.
    data: Path
    languages: tuple[str, str]

    @property
    def is_run(self) -> bool:
        return Path(self.model, "checkpoints").is_dir()

    @property
    def summarises(self) -> bool:
        return self.model in BARTS.values()

    @property
    def prefix(self) -> str:
        return "" if self.is_run or self.summarises else T5_PREFIX

    @property
    def alpha(self) -> float:
        """The power of the length by which a run divides a beam's score, or else the peers' default of 1."""
        if not self.is_run:
            return 1.0
        options = json.loads(Path(self.model, "config.json").read_text("utf-8"))["usage"]["options"]
        return options["alpha"] if options.get("length_penalty") == "average" else 1.0

    def sources(self, most: int | None = None) -> list[str]:
        return self._lines(self.languages[0], most)

    def bleu(self, outputs: list[str]) -> float | None:
        """Of the outputs for `sources(len(outputs))`. Summaries have no references."""
        if self.summarises:
            return None
        target = self.languages[1]
        return sacrebleu.BLEU(trg_lang=target).corpus_score(outputs, [self._lines(target, len(outputs))]).score

    def _lines(self, language: str, most: int | None) -> list[str]:
        """Taken evenly from the whole file, since one article's lines are much alike."""
        lines = list(read_lines(str(self.data / f"test.{language}")))
        lines = _articles(lines) if self.summarises else lines
        count = min(most or len(lines), len(lines))
        return [lines[place * len(lines) // count] for place in range(count)]


def _articles(sentences: list[str]) -> list[str]:
    """A news test set has its articles' sentences in order."""
    articles = [""]
    for sentence in sentences:
        if len(articles[-1].split()) >= ARTICLE_WORDS:
            articles.append("")
        articles[-1] = f"{articles[-1]} {sentence}".strip()
    return articles
