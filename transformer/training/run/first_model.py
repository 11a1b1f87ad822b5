"""The model that a run begins with: a new one, whose vocabulary is learnt or borrowed, or the one to fine-tune."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from transformer.data.corpus import Pair
from transformer.data.selection import Selection, sample_pairs
from transformer.decoding.task import Task
from transformer.errors import TransformerError
from transformer.interop.families import OWN
from transformer.interop.importing import import_model
from transformer.loading import read_model
from transformer.model.config import ModelConfig
from transformer.settings import flag
from transformer.storage.arrays import checksum
from transformer.storage.folder import StoredModel, Usage, is_model_folder, read_folder
from transformer.text.bpe import LONGEST_PIECE, RESERVED, BpeTokenizer, train_bpe
from transformer.text.tidying import SourceHabits, Tidier, survey
from transformer.text.tokenizer import Tokenizer
from transformer.training.config import TrainConfig, chosen_settings
from transformer.training.presets import ARCHITECTURE, DECODING
from transformer.training.run.mixing import is_mixed, with_tasks

MOST_SURVEYED = 50_000
# A vocabulary is learnt again if more than this share of its text was in pairs that then prove too long.
MOST_WASTED = 0.01


def first_model(
    config: TrainConfig, selection: Selection, earlier: StoredModel | None, earlier_weights: int | None
) -> tuple[StoredModel, list[Task]]:
    """Also gives each corpus's task.

    `earlier` is from a start with the same data and vocabulary, which saved no checkpoint. `earlier_weights` is the
    checksum of those that it was to fine-tune.
    """
    if not config.init_from:
        return _new_model(config, selection, earlier)
    model, tasks = with_tasks(config, selection.corpora, read_model(config.init_from))
    check_architecture(config, model.config, config.init_from)
    if earlier and checksum(model.params) == earlier_weights:
        habits = earlier.usage.source_habits
    else:
        habits = (model.usage.source_habits or SourceHabits()) + _habits(_sample(config, selection, MOST_SURVEYED))
    usage = replace(model.usage, source_habits=habits, added_rows=())
    return replace(model, config=replace(model.config, dropout=config.dropout), usage=usage), tasks


def _new_model(
    config: TrainConfig, selection: Selection, earlier: StoredModel | None
) -> tuple[StoredModel, list[Task]]:
    # A vocabulary is learnt with the corpora's prefixes. To settle those, one of bytes alone will do.
    start = (
        _borrowing(config, config.tokenizer) if config.tokenizer else _untrained(config, train_bpe([], RESERVED + 2))
    )
    model, tasks = with_tasks(config, selection.corpora, start)
    if earlier:
        tokenizer, habits = model.tokenizer if config.tokenizer else earlier.tokenizer, earlier.usage.source_habits
    elif config.tokenizer:
        tokenizer, habits = model.tokenizer, _habits(_sample(config, selection, MOST_SURVEYED))
    else:
        sample = _sample(config, selection, config.tokenizer_sample)
        tidy = Tidier(habits := _habits(sample))
        prefixes = [task.prefix if is_mixed(selection.corpora) else "" for task in tasks]
        pairs: list[Pair] = [(prefixes[place] + tidy(source), target) for place, (source, target) in sample]
        tokenizer = _learn_vocabulary(config, pairs)
    sizes, usage = replace(model.config, vocab_size=tokenizer.size), replace(model.usage, source_habits=habits)
    return replace(model, config=sizes, tokenizer=tokenizer, usage=usage), tasks


def _untrained(config: TrainConfig, tokenizer: Tokenizer) -> StoredModel:
    sizes: dict[str, Any] = {name: getattr(config, name) for name in ARCHITECTURE}
    head_width = sizes["width"] // sizes["heads"]
    sizes["max_positions"] = config.max_length if config.positions == "learnt" else 0
    model = ModelConfig(vocab_size=tokenizer.size, head_width=head_width, dropout=config.dropout, **sizes)
    return StoredModel(
        OWN.name, model, tokenizer, Usage(options=dict(DECODING.get(config.preset or "", {}))), params={}
    )


def _borrowing(config: TrainConfig, name: str) -> StoredModel:
    """A new model with another's vocabulary, which includes the ids that pad, start and end a sentence."""
    lender = read_vocabulary(name)
    model, theirs = _untrained(config, lender.tokenizer), lender.config
    ours = replace(model.config, pad_id=theirs.pad_id, start_id=theirs.start_id, end_id=theirs.end_id)
    if max(ours.pad_id, ours.start_id, ours.end_id) >= ours.vocab_size:
        raise TransformerError(f"--tokenizer {name}: its tokenizer lacks the token that pads, starts or ends a text.")
    in_no_target = {ours.pad_id, ours.start_id} - {ours.end_id, *lender.tokenizer.target_start}
    banned = () if isinstance(lender.tokenizer, BpeTokenizer) else tuple(sorted(in_no_target))
    return replace(model, config=ours, usage=replace(model.usage, banned_ids=banned))


def read_vocabulary(name: str) -> StoredModel:
    """The model that --tokenizer names. Its weights aren't read, and a run needn't have any yet."""
    folder = Path(name).expanduser()
    try:
        return read_folder(folder)[0] if is_model_folder(folder) else import_model(name)
    except TransformerError as error:
        raise TransformerError(f"--tokenizer: {error}") from error


def check_architecture(config: TrainConfig, model: ModelConfig, name: str) -> None:
    # A preset's vocab_size says nothing of a vocabulary that came from elsewhere.
    for setting in (*ARCHITECTURE, *{"vocab_size"} & chosen_settings(config).keys()):
        asked, fixed = getattr(config, setting), getattr(model, setting)
        if asked not in (None, fixed) and not (setting == "vocab_size" and asked > fixed):
            raise TransformerError(f"{flag(setting)} can't be {asked}: in {name} it is {fixed}.")


def _sample(config: TrainConfig, selection: Selection, size: int) -> list[tuple[int, Pair]]:
    limit = config.max_length

    def may_fit(text: str) -> bool:
        return len(text) <= limit or (len(text) <= LONGEST_PIECE * limit and len(text.split()) <= limit)

    return sample_pairs(selection, size, config.seed, may_fit)


def _habits(sample: list[tuple[int, Pair]]) -> SourceHabits:
    return survey(source for _, (source, _) in sample[:: len(sample) // MOST_SURVEYED + 1])


def _learn_vocabulary(config: TrainConfig, pairs: list[Pair]) -> Tokenizer:
    def learn(pairs: list[Pair]) -> Tokenizer:
        return train_bpe([text for pair in pairs for text in pair], config.vocab_size or 0, config.max_han_piece)

    def fits(text: str) -> bool:
        is_short = len(text.encode()) + 2 <= config.max_length  # No piece is less than a byte.
        return is_short or len(tokenizer.encode_source([text])[0]) <= config.max_length

    def characters(pairs: list[Pair]) -> int:
        return sum(len(text) for pair in pairs for text in pair)

    tokenizer = learn(pairs)
    kept = [pair for pair in pairs if all(map(fits, pair))]
    return learn(kept) if kept and characters(kept) < (1 - MOST_WASTED) * characters(pairs) else tokenizer
