"""The validation sets, and the loss, the metrics and sample outputs on them."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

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
from transformer.evaluation import SCORE_TITLES, bleu_metric, compute_scores
from transformer.storage.folder import StoredModel
from transformer.training import record
from transformer.training.languages import prompt_tokens, reversed_columns
from transformer.training.record import Progress, ValidationScores, score_name
from transformer.training.spec import RunSpec

if TYPE_CHECKING:
    from transformer.training.setup import Run

SAMPLES = 3
MORE_METRICS = ("rouge", "exact")
# Runs a function on each of n shares of the sentences, where share i is slice(i, None, n), and lists the results.
ShareOut = Callable[[Callable[[slice], Any]], list[Any]]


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
    more_metrics: tuple[str, ...]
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
        counts = PairCounts(unit="text" if spec.pre_trains else "pair")
        texts.append(ValidationText(name, str(folder / record.HELD_OUT), held_out, spec.run_task, pair_counts=counts))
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
    encode.add_warnings(text.pair_counts)
    references = [target for _, target in text.pairs[: spec.bleu_lines]]
    bleu = bleu_metric([references], spec.bleu_tokenize, prompt.target_language)
    needs_more = text.task not in (None, "translate") or spec.best_by in MORE_METRICS
    return ValidationSet(text, store, bleu, MORE_METRICS if needs_more else (), text.pair_counts.describe(text.origin))


class ValidationResult(NamedTuple):
    loss: float
    bleu: float | None
    samples: list[tuple[str, str]]
    more: dict[str, float] | None = None  # These are the ROUGE scores and exact match.

    @property
    def scores(self) -> ValidationScores:
        return ValidationScores(self.loss, self.bleu, **self.more or {})


def validate(model: Translator, data: ValidationSet, bleu_lines: int, share_out: ShareOut) -> ValidationResult:
    """Decode as the run will by default, but greedily, which is several times as fast."""
    loss = validation_loss(model, data, share_out)
    sources, references = zip(*data.pairs[:bleu_lines], strict=True)

    def decode(share: slice) -> list[str] | None:
        with contextlib.suppress(NoFiniteScore):  # The other hosts must hear of it too.
            return model.translate(sources[share], beam=1, **data.text.prompt)
        return None

    shares = share_out(decode)
    if None in shares:
        raise NoFiniteScore
    outputs = [shares[index % len(shares)][index // len(shares)] for index in range(len(sources))]
    bleu = data.bleu.corpus_score(outputs, [references]).score
    samples = list(dict(zip(sources, outputs, strict=True)).items())[:SAMPLES]
    return ValidationResult(loss, bleu, samples, compute_scores(data.more_metrics, outputs, [references], data.bleu))


def loss_result(model: Translator, data: ValidationSet, share_out: ShareOut) -> ValidationResult:
    """Many outputs may fill a hidden span equally well, so pre-training compares none with a reference."""
    return ValidationResult(validation_loss(model, data, share_out), None, [])


def untrained_result(model: Translator, data: ValidationSet, share_out: ShareOut) -> ValidationResult:
    """An untrained model would write nonsense up to the length limit, which is slow, and scores 0."""
    zeros = dict.fromkeys(ValidationScores._field_defaults, 0.0) if data.more_metrics else None
    return ValidationResult(validation_loss(model, data, share_out), 0.0, [], zeros)


def validation_loss(model: Translator, data: ValidationSet, share_out: ShareOut) -> float:
    """The mean cross-entropy per token, without label smoothing."""
    store = data.store

    def log_prob(share: slice) -> float:
        sides = ([side.sentence(index) for index in range(len(store))[share]] for side in (store.source, store.target))
        return float(score_pairs(model.device_model, TokenStore.of(*sides)).sum())

    loss = -sum(share_out(log_prob)) / store.target.lengths.sum()
    if not math.isfinite(loss):
        raise NoFiniteScore
    return float(loss)


def shown_scores(scores: ValidationScores, best_by: str) -> dict[str, float]:
    """The few scores that messages have room for, by their titles. The logs have them all."""
    names = ["bleu"] if scores.rougeL is None else ["rougeL", "exact" if best_by == "exact" else "bleu"]
    return {SCORE_TITLES[name]: scores.measured()[name] for name in names if name in scores.measured()}


def describe_scores(scores: ValidationScores, best_by: str) -> str:
    shown = "".join(f", {title} {score:.2f}" for title, score in shown_scores(scores, best_by).items())
    return f"validation loss {scores.loss:.3f}{shown}"


def score_table(run: "Run", scores: Sequence[ValidationScores], start: Sequence[ValidationScores]) -> str:
    """A row for each set, with its change since the `start`, if there is one."""

    def columns(scores: ValidationScores) -> dict[str, float]:
        return {"loss": scores.loss} | shown_scores(scores, run.spec.best_by)

    names = [data.text.name or UNNAMED_SET for data in run.validations]
    table = ""
    for index, (name, current) in enumerate(zip(names, scores, strict=True)):
        table += f"\n  {name:{max(map(len, names))}}"
        initial = columns(start[index]) if start else {}
        for title, score in columns(current).items():
            digits = 3 if title == "loss" else 2
            cell = f"{score:6.{digits}f}"
            if title in initial:
                cell = f"{initial[title]:6.{digits}f} → {cell} ({score - initial[title]:+.{digits}f})"
            table += f"  {title} {cell}"
    return table


def closing_summary(run: "Run", progress: Progress) -> list[str]:
    """How the best checkpoint compares with the start. Runs from old releases have no scores at step 0."""
    start, best = progress.at_start, progress.at_best
    if not (start and best):
        return []
    best_step = progress.best_steps(1)[0]
    lines = [f"Validation scores from step 0 to the best checkpoint (step {best_step}):{score_table(run, best, start)}"]
    if not progress.fine_tunes:
        return lines
    # The loss settles a tie.
    metric = "loss" if best[0].rank(run.spec.best_by) == start[0].rank(run.spec.best_by) else run.spec.best_by
    if best[0].rank(metric) <= start[0].rank(metric):
        name = run.validations[0].text.name or "the validation data"
        title = SCORE_TITLES.get(score_name(metric), metric)
        lines.append(
            f"Warning: no checkpoint beat the initial model's {title} on {name}. "
            "Check the data and its direction, or try a lower --learning-rate."
        )
    return lines
