"""A student's speed and BLEU beside its teacher's, text in and text out."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import tyro
from harness import in_turn, ratios, shown, spread, timed

import transformer
from transformer.evaluation import bleu_metric
from transformer.formats.lines import read_lines


@dataclass(frozen=True)
class Flags:
    teacher: str
    student: str
    input: Path
    reference: Path
    tokenize: str = "auto"
    """BLEU's tokeniser."""
    beams: tuple[int, ...] = (1, 5)
    repeats: int = 7
    """Timed rounds, after one that compiles. In each, both models take one pass."""


def main(flags: Flags) -> None:
    transformer.tune_process()
    models = {"teacher": transformer.load(flags.teacher), "student": transformer.load(flags.student)}
    sources, references = (list(read_lines(str(path))) for path in (flags.input, flags.reference))
    metric = bleu_metric([references], flags.tokenize)
    for beam in flags.beams:
        passes = {name: partial(timed, partial(model.translate, sources, beam=beam)) for name, model in models.items()}
        speeds = {}
        for name, ((_, texts), *rounds) in in_turn(passes, 1 + flags.repeats).items():
            speeds[name] = [len(sources) / seconds for seconds, _ in rounds]
            bleu = metric.corpus_score(texts, [references]).score
            print(f"beam {beam}, {name}: BLEU {bleu:.2f}, {shown(spread(speeds[name]))} lines/s")
        print(f"beam {beam}: the student is {shown(ratios(speeds['student'], speeds['teacher']), 2)} times as fast")


if __name__ == "__main__":
    main(tyro.cli(Flags, description=__doc__))
