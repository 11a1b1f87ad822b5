"""Loss, BLEU and a few sample translations, on data that isn't trained on."""

import math
from dataclasses import replace
from typing import NamedTuple

from transformer.data.preparation import ValidationSet
from transformer.decoding.results import NoFiniteScore
from transformer.decoding.translator import Translator, ready_model
from transformer.devices import Devices
from transformer.inference.scoring import score_pairs
from transformer.model.network import Params
from transformer.training.run.run import Run

SAMPLES = 3


class Validation(NamedTuple):
    loss: float  # Cross-entropy for each token, without smoothing.
    bleu: float
    samples: list[tuple[str, str]]


def validate(run: Run, data: ValidationSet, params: Params, devices: Devices) -> Validation:
    translator = Translator(replace(run.model, params=params), run.plan.precision, devices)
    loss = -score_pairs(ready_model(translator).placed, data.store).sum() / data.store.target.lengths.sum()
    if not math.isfinite(loss):
        raise NoFiniteScore
    sources, references = zip(*data.pairs[: run.config.bleu_lines], strict=True)
    outputs = translator.translate(sources, beam=1)
    bleu = run.bleu.corpus_score(outputs, [references]).score
    return Validation(float(loss), bleu, list(zip(sources, outputs, strict=True))[:SAMPLES])
