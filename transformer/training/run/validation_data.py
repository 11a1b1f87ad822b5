"""The pairs that a run is validated on: those that --valid-split holds out, and then the sets that --valid names."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from sacrebleu.metrics import BLEU

from transformer.data.corpus import Pair
from transformer.data.selection import in_direction_of
from transformer.data.store import TokenStore
from transformer.data.tally import Tally, whole_pairs
from transformer.data.tokenising import PairEncoder
from transformer.decoding.task import Task, own_task, settled_task
from transformer.errors import TransformerError
from transformer.evaluation.metrics import bleu_metric
from transformer.storage.folder import StoredModel
from transformer.training.config import TrainConfig
from transformer.training.inputs import Inputs
from transformer.training.run import ownership
from transformer.training.run.languages import backward_columns
from transformer.training.run.mixing import main_corpus, signal_of
from transformer.training.valid_sets import HELD_OUT


@dataclass(frozen=True)
class ValidationText:
    name: str  # Empty for a first set that was given none.
    origin: str
    pairs: list[Pair]
    task: dict[str, str] = field(default_factory=dict)  # Its own options of decoding.
    tally: Tally = field(default_factory=Tally)


@dataclass(frozen=True)
class ValidationSet:
    text: ValidationText
    store: TokenStore  # The pairs that are within the length limit.
    bleu: BLEU
    report: str

    @property
    def pairs(self) -> list[Pair]:
        return self.text.pairs


def read_validation(inputs: Inputs, rules: int, held_out: list[Pair], folder: Path) -> list[ValidationText]:
    bleu_metric([], inputs.config.bleu_tokenize)  # So that a tokeniser that can't be used is found before any work.
    texts = []
    if held_out:
        name = HELD_OUT if inputs.valid_sets else ""
        texts.append(ValidationText(name, str(folder / ownership.HELD_OUT), held_out))
    for each in inputs.valid_sets:
        tally = Tally()
        # Another task may well be the other direction.
        corpus = each.corpus if each.task else in_direction_of(main_corpus(inputs.corpora), each.corpus, rules)
        origin = f"{each.name} ({each.corpus.name})" if each.name else each.corpus.name
        if names := backward_columns(corpus, rules, Task(**each.task)):
            raise TransformerError(
                f"The validation set {origin}: is read from {names[0]} to {names[1]}, but its languages go the other "
                f"way. Give it the columns {names[1]},{names[0]}."
            )
        texts.append(ValidationText(each.name, origin, list(whole_pairs(corpus, rules, tally)), each.task, tally))
    return texts


def of_the_trained_tasks(texts: list[ValidationText], model: StoredModel, mix: list[Task]) -> list[Pair]:
    """The pairs whose sources shouldn't be trained on. A set for another task may well share them."""
    trained = {signal_of(task, model) for task in mix}
    chosen = [text for text in texts if not text.task or signal_of(settled_task(model, text.task), model) in trained]
    return [pair for text in chosen for pair in text.pairs]


def validation_set(text: ValidationText, model: StoredModel, encode: PairEncoder, config: TrainConfig) -> ValidationSet:
    """`encode` is for the task that the run remembers."""
    task = own_task(model)
    if text.task:
        try:
            task = settled_task(model, text.task)
        except TransformerError as error:
            raise TransformerError(f"The validation set {text.origin}: {error}") from error
        encode = replace(encode, tokenizer=task.tokenizer(model), prefix=task.prefix)
    store = TokenStore.of(*encode(text.pairs, text.tally))
    if not len(store):
        raise TransformerError(text.tally.counts(text.origin))
    references = [target for _, target in text.pairs[: config.bleu_lines]]
    bleu = bleu_metric([references], config.bleu_tokenize, task.target_language)
    return ValidationSet(text, store, bleu, text.tally.describe(text.origin))
