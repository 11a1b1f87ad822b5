"""The validation sets, and the loss, BLEU and sample translations on them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from sacrebleu.metrics import BLEU

from transformer.data.corpus import HELD_OUT_SET, UNNAMED_SET, Pair, PairCounts, main_corpus, nonempty_pairs
from transformer.data.prepare import PairEncoder, match_direction
from transformer.data.store import TokenStore
from transformer.decoding.options import Task
from transformer.decoding.results import NoFiniteScore
from transformer.decoding.scoring import score_pairs
from transformer.decoding.tasks import Prompt, resolve_prompt, stored_prompt
from transformer.decoding.translator import Translator
from transformer.errors import TransformerError
from transformer.evaluation import bleu_metric
from transformer.storage.folder import StoredModel
from transformer.training import record
from transformer.training.languages import prompt_tokens, reversed_columns
from transformer.training.record import Progress, ValidationScores
from transformer.training.spec import RunSpec

if TYPE_CHECKING:
    from transformer.training.setup import Run

SAMPLES = 3


@dataclass(frozen=True)
class ValidationText:
    name: str  # It is empty if the first set was given no name.
    origin: str
    pairs: list[Pair]
    task: Task | None
    prompt: dict[str, str] = field(default_factory=dict)  # The set's own prefix and languages.
    pair_counts: PairCounts = field(default_factory=PairCounts)


@dataclass(frozen=True)
class ValidationSet:
    text: ValidationText
    store: TokenStore  # The pairs that are within the length limit.
    bleu: BLEU
    report: str

    @property
    def pairs(self) -> list[Pair]:
        return self.text.pairs


def read_validation(spec: RunSpec, held_out: list[Pair], folder: Path) -> list[ValidationText]:
    """Read the pairs that --valid-split held out, and then the sets that --valid names."""
    bleu_metric([], spec.bleu_tokenize)  # This refuses an unusable BLEU tokeniser before any work is done.
    texts = []
    if held_out:
        name = HELD_OUT_SET if spec.valid_sets else ""
        texts.append(ValidationText(name, str(folder / record.HELD_OUT), held_out, spec.run_task))
    for each in spec.valid_sets:
        pair_counts = PairCounts()
        # A set with its own prompt may go in the other direction on purpose.
        corpus = spec.valid_corpus(each)
        corpus = corpus if each.prompt else match_direction(main_corpus(spec.corpora), corpus)
        origin = f"{each.name} ({each.corpus.name})" if each.name else each.corpus.name
        if names := reversed_columns(corpus, Prompt(**each.prompt)):
            raise TransformerError(
                f"The validation set {origin}: is read from {names[0]} to {names[1]}, but its languages go the other "
                f"way. Give it the columns {names[1]},{names[0]}."
            )
        pairs = list(nonempty_pairs(corpus, pair_counts))
        texts.append(ValidationText(each.name, origin, pairs, spec.task_of(each), each.prompt, pair_counts))
    return texts


def pairs_of_trained_prompts(texts: list[ValidationText], model: StoredModel, mix: list[Prompt]) -> list[Pair]:
    """The pairs whose sources shouldn't be trained on. A set for an untrained prompt may share its sources."""
    trained = {prompt_tokens(prompt, model) for prompt in mix}
    sets = [
        text for text in texts if not text.prompt or prompt_tokens(resolve_prompt(model, text.prompt), model) in trained
    ]
    return [pair for text in sets for pair in text.pairs]


def tokenize_validation(text: ValidationText, model: StoredModel, encode: PairEncoder, spec: RunSpec) -> ValidationSet:
    """`encode` is set up for the run's stored prompt."""
    prompt = stored_prompt(model)
    if text.prompt:
        try:
            prompt = resolve_prompt(model, text.prompt)
        except TransformerError as error:
            raise TransformerError(f"The validation set {text.origin}: {error}") from error
        encode = replace(encode, tokenizer=prompt.tokenizer(model), prefix=prompt.prefix)
    store = TokenStore.of(*encode(text.pairs, text.pair_counts))
    if not len(store):
        raise TransformerError(text.pair_counts.counts(text.origin))
    encode.warn_of_lengths(text.pair_counts)
    references = [target for _, target in text.pairs[: spec.bleu_lines]]
    bleu = bleu_metric([references], spec.bleu_tokenize, prompt.target_language)
    return ValidationSet(text, store, bleu, text.pair_counts.describe(text.origin))


class ValidationResult(NamedTuple):
    loss: float
    bleu: float
    samples: list[tuple[str, str]]


def validate(model: Translator, data: ValidationSet, bleu_lines: int) -> ValidationResult:
    loss = validation_loss(model, data)
    sources, references = zip(*data.pairs[:bleu_lines], strict=True)
    outputs = model.translate(sources, beam=1, **data.text.prompt)
    bleu = data.bleu.corpus_score(outputs, [references]).score
    return ValidationResult(loss, bleu, list(dict(zip(sources, outputs, strict=True)).items())[:SAMPLES])


def validation_loss(model: Translator, data: ValidationSet) -> float:
    """The mean cross-entropy per token, without label smoothing."""
    loss = -score_pairs(model.device_model, data.store).sum() / data.store.target.lengths.sum()
    if not math.isfinite(loss):
        raise NoFiniteScore
    return float(loss)


def score_table(run: "Run", scores: Sequence[ValidationScores], start: Sequence[ValidationScores]) -> str:
    """A row for each set, with its change since the `start`, if there is one."""
    names = [data.text.name or UNNAMED_SET for data in run.validations]
    rows = []
    for index, (name, current) in enumerate(zip(names, scores, strict=True)):
        loss, bleu = f"{current.loss:6.3f}", f"{current.bleu:6.2f}"
        if start:
            initial = start[index]
            loss = f"{initial.loss:6.3f} → {loss} ({current.loss - initial.loss:+.3f})"
            bleu = f"{initial.bleu:6.2f} → {bleu} ({current.bleu - initial.bleu:+.2f})"
        rows.append(f"\n  {name:{max(map(len, names))}}  loss {loss}  BLEU {bleu}")
    return "".join(rows)


def closing_summary(run: "Run", progress: Progress) -> list[str]:
    """How the best checkpoint compares with the start. Runs from old releases have no scores at step 0."""
    start, best = progress.at_start, progress.at_best
    if not (start and best):
        return []
    best_step = progress.best_steps(1)[0]
    lines = [f"Validation scores from step 0 to the best checkpoint (step {best_step}):{score_table(run, best, start)}"]
    by_bleu = run.spec.best_by == "bleu" and best[0].bleu != start[0].bleu  # The loss settles a tie.
    improved = best[0].bleu > start[0].bleu if by_bleu else best[0].loss < start[0].loss
    if progress.fine_tunes and not improved:
        name = run.validations[0].text.name or "the validation data"
        lines.append(
            f"Warning: no checkpoint beat the initial model's {'BLEU' if by_bleu else 'loss'} on {name}. "
            "Check the data and its direction, or try a lower --learning-rate."
        )
    return lines
