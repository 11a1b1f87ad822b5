"""Loss, BLEU and a few sample translations, on data that isn't trained on."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from transformer.decoding.results import NoFiniteScore
from transformer.decoding.translator import Translator, ready_model
from transformer.inference.scoring import score_pairs
from transformer.training.run.progress import Measure, Progress
from transformer.training.run.run import Run
from transformer.training.run.validation_data import ValidationSet
from transformer.training.valid_sets import UNNAMED

SAMPLES = 3


class Validation(NamedTuple):
    loss: float
    bleu: float
    samples: list[tuple[str, str]]


def validate(model: Translator, data: ValidationSet, bleu_lines: int) -> Validation:
    loss = validation_loss(model, data)
    sources, references = zip(*data.pairs[:bleu_lines], strict=True)
    outputs = model.translate(sources, beam=1, **data.text.task)
    bleu = data.bleu.corpus_score(outputs, [references]).score
    return Validation(loss, bleu, list(zip(sources, outputs, strict=True))[:SAMPLES])


def validation_loss(model: Translator, data: ValidationSet) -> float:
    """Cross-entropy for each token, without smoothing."""
    loss = -score_pairs(ready_model(model).placed, data.store).sum() / data.store.target.lengths.sum()
    if not math.isfinite(loss):
        raise NoFiniteScore
    return float(loss)


def side_by_side(run: Run, measures: Sequence[Measure], start: Sequence[Measure]) -> str:
    """A row for each set, with its change since the `start`, if there is one."""
    names = [data.text.name or UNNAMED for data in run.validations]
    rows = []
    for place, (name, now) in enumerate(zip(names, measures, strict=True)):
        loss, bleu = f"{now.loss:6.3f}", f"{now.bleu:6.2f}"
        if start:
            then = start[place]
            loss = f"{then.loss:6.3f} → {loss} ({now.loss - then.loss:+.3f})"
            bleu = f"{then.bleu:6.2f} → {bleu} ({now.bleu - then.bleu:+.2f})"
        rows.append(f"\n  {name:{max(map(len, names))}}  loss {loss}  BLEU {bleu}")
    return "".join(rows)


def closing_summary(run: Run, progress: Progress) -> list[str]:
    """How the best checkpoint compares with the start. A run that an earlier release began has no start."""
    start, best = progress.at_start, progress.at_best
    if not (start and best):
        return []
    lines = [f"Validation, from step 0 to the best step, {progress.best_steps(1)[0]}:{side_by_side(run, best, start)}"]
    by_bleu = run.config.best_by == "bleu" and best[0].bleu != start[0].bleu  # The loss settles a tie.
    gained = best[0].bleu > start[0].bleu if by_bleu else best[0].loss < start[0].loss
    if progress.fine_tunes and not gained:
        name = run.validations[0].text.name or "the validation data"
        lines.append(
            f"Warning: no checkpoint beat the start. By its {'BLEU' if by_bleu else 'loss'} on {name}, the model that "
            "the run began with is at least as good. Check the data and its direction, or try a lower --learning-rate."
        )
    return lines
