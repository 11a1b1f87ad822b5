"""The model that a run begins with."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from transformer.data.batching import round_up
from transformer.data.corpus import CHARACTERS_NAMED, Pair
from transformer.data.prepare import Selection, sample_pairs
from transformer.data.store import TokenStore
from transformer.decoding.options import max_tokens
from transformer.decoding.tasks import Task, stored_task
from transformer.errors import TransformerError
from transformer.interop.families import OWN
from transformer.interop.generation import PEER_DEFAULTS
from transformer.interop.importer import import_model
from transformer.loading import read_model
from transformer.model.config import ModelConfig
from transformer.parallel.hosts import note_once
from transformer.settings import flag
from transformer.storage.folder import GenerationConfig, StoredModel, is_model_folder, read_folder
from transformer.storage.params import checksum
from transformer.streams import CHUNK_CHARACTERS, chunked_by_size
from transformer.text.languages import same_language
from transformer.text.normalize import CorpusStatistics, Normalizer, corpus_statistics
from transformer.tokenizers import extend
from transformer.tokenizers.base import Tokenizer
from transformer.tokenizers.bpe import LONGEST_PIECE, RESERVED, BpeTokenizer, train_bpe
from transformer.tokenizers.extend import extension_of
from transformer.training.config import ARCHITECTURE, DECODING, TrainConfig, chosen_settings
from transformer.training.tasks import has_corpus_tasks, with_tasks

MAX_SURVEYED = 50_000
# A vocabulary is learnt again if more than this share of its text was in pairs that then prove too long.
MAX_WASTED = 0.01

# How far new rows lie from the old rows' mean, as a share of how far those do. At 0 they couldn't be told apart.
SPREAD = 0.5
ROWS_SAMPLED = 20_000
TARGETS_SAMPLED = 1_000_000
MANY_UNKNOWN = 0.01  # As a share of the targets.

# Summaries have under this share of their sources' tokens. So may translations from a script that the vocabulary
# spells badly, so a model becomes a summariser only if its sources are also longer than sentences are.
SUMMARY_SHARE, DOCUMENT_TOKENS = 0.5, 100
SUMMARY_RULES = ("min_length", "no_repeat_ngram", "alpha")


# The model that a run begins with: a new one, whose vocabulary is learnt or borrowed, or the one to fine-tune.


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
        corpus_stats = earlier.generation_config.source_habits
    else:
        corpus_stats = (model.generation_config.source_habits or CorpusStatistics()) + _corpus_stats(
            _sample(config, selection, MAX_SURVEYED)
        )
    generation_config = replace(model.generation_config, source_habits=corpus_stats, added_rows=())
    return replace(
        model, config=replace(model.config, dropout=config.dropout), generation_config=generation_config
    ), tasks


def _new_model(
    config: TrainConfig, selection: Selection, earlier: StoredModel | None
) -> tuple[StoredModel, list[Task]]:
    # A vocabulary is learnt with the corpora's prefixes. To settle those, one of bytes alone will do.
    start = (
        _borrowing(config, config.tokenizer) if config.tokenizer else _untrained(config, train_bpe([], RESERVED + 2))
    )
    model, tasks = with_tasks(config, selection.corpora, start)
    if earlier:
        tokenizer, corpus_stats = (
            model.tokenizer if config.tokenizer else earlier.tokenizer,
            earlier.generation_config.source_habits,
        )
    elif config.tokenizer:
        tokenizer, corpus_stats = model.tokenizer, _corpus_stats(_sample(config, selection, MAX_SURVEYED))
    else:
        sample = _sample(config, selection, config.tokenizer_sample)
        normalize = Normalizer(corpus_stats := _corpus_stats(sample))
        prefixes = [task.prefix if has_corpus_tasks(selection.corpora) else "" for task in tasks]
        pairs: list[Pair] = [(prefixes[place] + normalize(source), target) for place, (source, target) in sample]
        tokenizer = _learn_vocabulary(config, pairs)
    sizes, generation_config = (
        replace(model.config, vocab_size=tokenizer.size),
        replace(model.generation_config, source_habits=corpus_stats),
    )
    return replace(model, config=sizes, tokenizer=tokenizer, generation_config=generation_config), tasks


def _untrained(config: TrainConfig, tokenizer: Tokenizer) -> StoredModel:
    sizes: dict[str, Any] = {name: getattr(config, name) for name in ARCHITECTURE}
    head_width = sizes["width"] // sizes["heads"]
    sizes["max_positions"] = config.max_length if config.positions == "learnt" else 0
    model = ModelConfig(vocab_size=tokenizer.size, head_width=head_width, dropout=config.dropout, **sizes)
    return StoredModel(
        OWN.name, model, tokenizer, GenerationConfig(options=dict(DECODING.get(config.preset or "", {}))), params={}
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
    return replace(model, config=ours, generation_config=replace(model.generation_config, banned_ids=banned))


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


def _corpus_stats(sample: list[tuple[int, Pair]]) -> CorpusStatistics:
    return corpus_statistics(source for _, (source, _) in sample[:: len(sample) // MAX_SURVEYED + 1])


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
    return learn(kept) if kept and characters(kept) < (1 - MAX_WASTED) * characters(pairs) else tokenizer


# --extend-vocabulary: gives a model the characters that its corpus has and it lacks.


def extended(
    model: StoredModel, config: TrainConfig, selection: Selection, tasks: list[Task], earlier: StoredModel | None
) -> StoredModel:
    """`earlier` is from a start with the same data and initial model. It saves reading the corpus again."""
    if earlier and stored_task(earlier).prefix == stored_task(model).prefix and _is_extension(earlier, model.tokenizer):
        tokenizer = earlier.tokenizer
    else:
        tokenizer = _extended_tokenizer(model.tokenizer, selection, [task.prefix for task in tasks])
    model = _with_tokenizer(model, tokenizer, config.seed)
    check_architecture(config, model.config, "the extended model")
    return model


def unknown_advice(config: TrainConfig, tokenizer: Tokenizer, store: TokenStore) -> list[str]:
    if tokenizer.unknown_id is None:
        return []
    lengths = store.target.lengths[:TARGETS_SAMPLED]
    is_unknown = store.target.tokens[: lengths.sum()] == tokenizer.unknown_id
    share = np.logical_or.reduceat(is_unknown, np.cumsum(lengths) - lengths).mean()
    if share < MANY_UNKNOWN:
        return []
    remedy = "--extend-vocabulary adds the characters that it lacks."
    if config.tokenizer:
        remedy = "Without --tokenizer, it gets a vocabulary that spells any text."
    return [f"Warning: {share:.0%} of the targets have <unk>, so the model can't learn to write them. {remedy}"]


def _is_extension(earlier: StoredModel, tokenizer: Tokenizer) -> bool:
    """The same weights may have come with another tokenizer."""
    old = range(earlier.tokenizer.size - len(earlier.generation_config.added_rows))
    return list(map(earlier.tokenizer.piece, old)) == list(map(tokenizer.piece, range(tokenizer.size)))


def _extended_tokenizer(tokenizer: Tokenizer, selection: Selection, prefixes: list[str]) -> Tokenizer:
    extension = extension_of(tokenizer)
    if extension is None:
        return tokenizer
    marks: Counter[str] = Counter()
    for pairs in chunked_by_size(selection.indexed_pairs(), lambda placed: sum(map(len, placed[1])), CHUNK_CHARACTERS):
        targets = [target for _, (_, target) in pairs]
        extension.read([prefixes[place] + source for place, (source, _) in pairs], targets)
        marks += extend.count_marks(targets)
    larger = extension.tokenizer()
    if not (lost := extend.lost_marks(larger, marks)):
        return larger
    if not extend.can_widen(tokenizer):
        note_once(f"Warning: the tokenizer turns {' '.join(lost)} into ASCII, so the model will write those.")
        return larger
    note_once(
        f"The tokenizer turns {' '.join(lost)} into ASCII. Beside Chinese or Japanese, decoding widens them again."
    )
    return extend.widening(larger, lost)


def _with_tokenizer(model: StoredModel, tokenizer: Tokenizer, seed: int) -> StoredModel:
    """The model, with a first embedding for each token that the extended tokenizer has beyond its own."""
    added = range(model.tokenizer.size, tokenizer.size)
    if not added:
        note_once("The vocabulary lacks no character of the training data, so no token was added.")
        return replace(model, tokenizer=tokenizer)
    commonest = " ".join(repr(tokenizer.piece(token))[1:-1] for token in added[:CHARACTERS_NAMED])
    note_once(f"Added {len(added):,} tokens to the vocabulary. The commonest: {commonest}")
    random = np.random.default_rng([seed, added.start])
    embedding = {name: _grown(weight, added, random) for name, weight in sorted(model.params["embedding"].items())}
    # Spare rows past the tokenizer's end are used first, and a model may have banned them.
    banned = tuple(token for token in model.generation_config.banned_ids if token not in added)
    return replace(
        model,
        config=replace(model.config, vocab_size=len(embedding["table"])),
        tokenizer=tokenizer,
        generation_config=replace(model.generation_config, added_rows=tuple(added), banned_ids=banned),
        params=model.params | {"embedding": embedding},
    )


def _grown(weight: Any, added: range, random: np.random.Generator) -> np.ndarray:
    """A row near the mean gets about the mean logit, far below those of the tokens that the model would write."""
    weight = np.asarray(weight)
    old = weight[: added.start : added.start // ROWS_SAMPLED + 1].astype(np.float64)
    if weight.ndim == 1:
        new = np.full(len(added), np.median(old))  # The bias. A few of its numbers may be huge, to ban a token.
    else:
        new = old.mean(0) + SPREAD * old.std(0) * random.standard_normal((len(added), weight.shape[1]))
    return np.concatenate([weight[: added.start], new.astype(weight.dtype), weight[added.stop :]])


# How a run's model is to be decoded, as learnt from its data.


def fit_generation_config(
    config: TrainConfig, store: TokenStore, model: StoredModel
) -> tuple[GenerationConfig, list[str]]:
    """Decoding's limits follow the lengths that the model is trained on. Also gives what to tell the user."""
    sources, targets = store.source.lengths, store.target.lengths
    initial, notes = _for_its_task(model, sources, targets)
    if not config.init_from:
        initial = replace(initial, max_source_length=32, length_margin=16, max_output_length=2048)
    generation_config = replace(
        initial,
        max_source_length=min(max(round_up(sources.max(), 16), initial.max_source_length), max_tokens(model.config)),
        length_margin=max(int(np.quantile(targets - 2 * sources, 0.999, method="higher")) + 8, initial.length_margin),
        max_output_length=max(int(targets.max()), initial.max_output_length),
    )
    if (
        config.init_from
        and not config.max_source_length
        and generation_config.max_source_length > initial.max_source_length
    ):
        notes.append(
            f"Warning: decoding will split only lines of over {generation_config.max_source_length} tokens, where the initial "
            f"model's limit was {initial.max_source_length}. If this run is too short to teach it such lines, give "
            f"--max-source-length {initial.max_source_length}, here or in decoding."
        )
    return generation_config, notes


def _for_its_task(model: StoredModel, sources: np.ndarray, targets: np.ndarray) -> tuple[GenerationConfig, list[str]]:
    """A model may be taught to summarise, and a summariser may be taught something else."""
    generation_config, task = model.generation_config, stored_task(model)
    shortens = targets.sum() < SUMMARY_SHARE * sources.sum() and "translat" not in task.prefix.lower()
    languages = task.source_language, task.target_language
    has_documents, crosses = np.median(sources) >= DOCUMENT_TOKENS, all(languages) and not same_language(*languages)
    if shortens and generation_config.summarises and (has_documents or not crosses):
        least = min(generation_config.options.get("min_length", 1), int(targets.min()) - 1)
        return replace(generation_config, options=generation_config.options | {"min_length": least}), []
    if shortens and has_documents:
        return replace(generation_config, summarises=True), [
            "The targets look like summaries, so decoding won't split long lines."
        ]
    if not generation_config.summarises:
        return generation_config, []
    options = PEER_DEFAULTS | {
        name: value for name, value in generation_config.options.items() if name not in SUMMARY_RULES
    }
    longest, margin = max_tokens(model.config), GenerationConfig.length_margin
    return replace(
        generation_config, summarises=False, options=options, max_output_length=longest, length_margin=margin
    ), [
        "The targets don't look like summaries, so decoding will split long lines, and won't use the initial model's "
        "rules for the length of a summary or against repeats."
    ]
