"""The model that a run begins with: a new one with a vocabulary learnt from the data, or the one to fine-tune."""

from dataclasses import replace
from typing import Any

from transformer.data.corpus import Pair
from transformer.data.selection import Selection, sample_pairs
from transformer.errors import TransformerError
from transformer.interop.families import OWN
from transformer.loading import read_model
from transformer.model.config import ModelConfig
from transformer.settings import flag
from transformer.storage.arrays import checksum
from transformer.storage.folder import StoredModel, Usage
from transformer.text.bpe import LONGEST_PIECE, train_bpe
from transformer.text.tidying import SourceHabits, Tidier, survey
from transformer.text.tokenizer import Tokenizer
from transformer.training.config import TrainConfig
from transformer.training.presets import ARCHITECTURE
from transformer.training.run.languages import check_codes, with_task

MOST_SURVEYED = 50_000
# A vocabulary is learnt again if more than this share of its text was in pairs that then prove too long.
MOST_WASTED = 0.01


def first_model(
    config: TrainConfig, selection: Selection, earlier: StoredModel | None, earlier_weights: int | None
) -> StoredModel:
    """`earlier` is from a start with the same data and vocabulary, which saved no checkpoint.

    `earlier_weights` is the checksum of those that it was to fine-tune.
    """
    if not config.init_from:
        check_codes(config)
        return with_task(config, _new_model(config, selection, earlier))
    model = with_task(config, read_model(config.init_from))
    check_architecture(config, model.config, config.init_from)
    if earlier and checksum(model.params) == earlier_weights:
        habits = earlier.usage.source_habits
    else:
        habits = (model.usage.source_habits or SourceHabits()) + _habits(_sample(config, selection, MOST_SURVEYED))
    usage = replace(model.usage, source_habits=habits, added_rows=())
    return replace(model, config=replace(model.config, dropout=config.dropout), usage=usage)


def _new_model(config: TrainConfig, selection: Selection, earlier: StoredModel | None) -> StoredModel:
    if earlier:
        tokenizer, habits = earlier.tokenizer, earlier.usage.source_habits
    else:
        pairs = _sample(config, selection, config.tokenizer_sample)
        tidy = Tidier(habits := _habits(pairs))
        tokenizer = _learn_vocabulary(config, [(tidy(source), target) for source, target in pairs])
    sizes: dict[str, Any] = {name: getattr(config, name) for name in ARCHITECTURE}
    head_width = sizes["width"] // sizes["heads"]
    sizes["max_positions"] = config.max_length if config.positions == "learnt" else 0
    model = ModelConfig(vocab_size=tokenizer.size, head_width=head_width, dropout=config.dropout, **sizes)
    return StoredModel(OWN.name, model, tokenizer, Usage(source_habits=habits), params={})


def check_architecture(config: TrainConfig, model: ModelConfig, name: str) -> None:
    for setting in (*ARCHITECTURE, "vocab_size"):
        asked, fixed = getattr(config, setting), getattr(model, setting)
        if asked not in (None, fixed) and not (setting == "vocab_size" and asked > fixed):
            raise TransformerError(f"{flag(setting)} can't be {asked}: in {name} it is {fixed}.")


def _sample(config: TrainConfig, selection: Selection, size: int) -> list[Pair]:
    limit = config.max_length

    def may_fit(text: str) -> bool:
        return len(text) <= limit or (len(text) <= LONGEST_PIECE * limit and len(text.split()) <= limit)

    return sample_pairs(selection, size, config.seed, may_fit)


def _habits(pairs: list[Pair]) -> SourceHabits:
    return survey(source for source, _ in pairs[:: len(pairs) // MOST_SURVEYED + 1])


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
