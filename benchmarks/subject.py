"""What the decoding benchmarks translate, and with which model."""

from dataclasses import dataclass
from pathlib import Path

import sacrebleu

from transformer.data.lines import read_lines

T5_SMALL = "google-t5/t5-small"
SHORT_NAMES = {"t5-small": T5_SMALL, "flan-t5-base": "google/flan-t5-base"}
T5_PREFIX = "translate English to German: "


@dataclass(frozen=True)
class Subject:
    model: str  # A T5 on the hub, or the folder of one of our runs.
    data: Path
    languages: tuple[str, str]

    @property
    def is_run(self) -> bool:
        return Path(self.model, "checkpoints").is_dir()

    @property
    def prefix(self) -> str:
        return "" if self.is_run else T5_PREFIX

    def sources(self, most: int | None = None) -> list[str]:
        return self._lines(self.languages[0], most)

    def bleu(self, outputs: list[str]) -> float:
        """Of the outputs for `sources(len(outputs))`."""
        target = self.languages[1]
        return sacrebleu.BLEU(trg_lang=target).corpus_score(outputs, [self._lines(target, len(outputs))]).score

    def _lines(self, language: str, most: int | None) -> list[str]:
        """Taken evenly from the whole file, since one article's lines are much alike."""
        lines = list(read_lines(str(self.data / f"test.{language}")))
        count = min(most or len(lines), len(lines))
        return [lines[place * len(lines) // count] for place in range(count)]
