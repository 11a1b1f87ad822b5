"""The model that a run begins with: a new one, with a trained or reused tokenizer, or the one to fine-tune."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from transformer.buckets import connected, is_bucket, run_path
from transformer.data.corpus import MAX_CHARACTERS_LISTED, Pair
from transformer.data.prepare import Selection, normalize_all, pairs_that_fit, sample_pairs
from transformer.decoding.tasks import Prompt, stored_prompt
from transformer.errors import TransformerError
from transformer.interop.families import TRANSFORMER
from transformer.interop.importer import import_without_params
from transformer.iterators import CHUNK_CHARACTERS, chunked_by_size
from transformer.model.config import ModelConfig
from transformer.parallel.hosts import note_once
from transformer.settings import flag
from transformer.storage.folder import GenerationConfig, StoredModel, is_model_folder, read_folder
from transformer.storage.params import checksum
from transformer.terminal import plural
from transformer.text.normalize import CorpusStatistics, Normalizer, corpus_statistics
from transformer.tokenizers import extend
from transformer.tokenizers.base import DEFAULT_SENTINELS, Tokenizer
from transformer.tokenizers.bpe import MAX_TOKEN_LENGTH, RESERVED_TOKENS, BpeTokenizer, train_bpe, with_sentinels
from transformer.tokenizers.extend import create_extension
from transformer.tokenizers.families import T5Tokenizer
from transformer.training.config import ARCHITECTURE, DECODING
from transformer.training.languages import has_corpus_prompts, with_prompts
from transformer.training.spec import RunSpec

STATISTICS_SAMPLE = 50_000
SOURCE_CHARACTERS_SAMPLED = 1000  # Whole documents would fill the memory.
# A tokenizer is trained again if more than this share of its text was in pairs that then prove too long.
MAX_SKIPPED_SHARE = 0.01
# Pre-training extends the vocabulary if a larger share of a sample's tokens is <unk>.
MAX_UNKNOWN_TOKEN_SHARE, TEXTS_CHECKED = 0.005, 5000
# New embeddings get this share of the old ones' standard deviation. At 0, the new tokens couldn't be told apart.
NEW_ROW_STD = 0.5
ROWS_SAMPLED = 20_000


class InitialModel(NamedTuple):
    model: StoredModel
    prompts: list[Prompt]  # One for each corpus.
    checksum: int | None = None  # The checksum of the parameters to fine-tune, before any tokens are added.


def initial_model(
    spec: RunSpec, selection: Selection, pretrained: StoredModel | None, earlier: InitialModel | None = None
) -> InitialModel:
    """Build the model to train from scratch, or adapt the `pretrained` one, which --init-from names.

    `earlier` is from a start with the same data and tokenizer settings. Its tokenizer and its corpus statistics are
    reused, which saves reading the corpus again.
    """
    if pretrained is None:
        return _from_scratch(spec, selection, earlier.model if earlier else None)
    model, prompts = with_prompts(spec, selection.corpora, pretrained)
    check_architecture(spec, model.config, str(spec.init_from))
    initial_checksum = checksum(model.params)
    reusable = earlier.model if earlier and earlier.checksum == initial_checksum else None
    sample = [] if reusable else _sample_pairs(spec, selection, STATISTICS_SAMPLE)
    if reusable:
        statistics = reusable.generation_config.source_habits
    elif statistics := _statistics(spec, sample):
        statistics += model.generation_config.source_habits or CorpusStatistics()
    model = model.with_generation(source_habits=statistics, added_rows=())
    model = replace(model, config=replace(model.config, dropout=spec.dropout))
    extends = spec.extend_vocabulary
    if extends is None and spec.pre_trains:
        extends = bool(reusable.generation_config.added_rows) if reusable else _loses_much(model.tokenizer, sample)
        if extends:
            note_once("The vocabulary lacks many of the text's characters. --no-extend-vocabulary leaves them out.")
    if extends:
        model = _extend_vocabulary(model, spec, selection, prompts, reusable)
    return InitialModel(model, prompts, initial_checksum)


def _from_scratch(spec: RunSpec, selection: Selection, earlier: StoredModel | None) -> InitialModel:
    # The tokenizer is trained on text with the corpora's prefixes. To work those out, a byte-level tokenizer is enough.
    if spec.tokenizer:
        start = _with_tokenizer_of(spec, spec.tokenizer)
    else:
        start = _untrained(spec, train_bpe([], RESERVED_TOKENS + 2))
    model, prompts = with_prompts(spec, selection.corpora, start)
    if earlier:
        tokenizer = model.tokenizer if spec.tokenizer else earlier.tokenizer
        statistics = earlier.generation_config.source_habits
    elif spec.tokenizer:
        tokenizer, statistics = model.tokenizer, _statistics(spec, _sample_pairs(spec, selection, STATISTICS_SAMPLE))
    else:
        sample = _sample_pairs(spec, selection, spec.tokenizer_sample)
        statistics = _statistics(spec, sample)
        normalize = Normalizer(statistics) if statistics else str
        prefixes = [prompt.prefix if has_corpus_prompts(selection.corpora) else "" for prompt in prompts]
        sources = normalize_all(normalize, [source for _, (source, _) in sample], selection.workers)
        pairs: list[Pair] = [
            (prefixes[index] + source, target) for source, (index, (_, target)) in zip(sources, sample, strict=True)
        ]
        tokenizer = _train_tokenizer(spec, pairs, selection.workers)
    model = replace(model, config=replace(model.config, vocab_size=tokenizer.size), tokenizer=tokenizer)
    return InitialModel(model.with_generation(source_habits=statistics), prompts)


def _untrained(spec: RunSpec, tokenizer: Tokenizer) -> StoredModel:
    generation_config = GenerationConfig(options=dict(DECODING.get(spec.preset or "", {})))
    return StoredModel(TRANSFORMER.name, spec.new_model(tokenizer.size), tokenizer, generation_config, params={})


def _with_tokenizer_of(spec: RunSpec, name: str) -> StoredModel:
    """A new model with another's vocabulary, which includes the ids that pad, start and end a sentence."""
    other = read_tokenizer_model(name)
    model, ids = _untrained(spec, other.tokenizer), other.config
    config = replace(model.config, pad_id=ids.pad_id, start_id=ids.start_id, end_id=ids.end_id)
    if max(config.pad_id, config.start_id, config.end_id) >= config.vocab_size:
        raise TransformerError(f"--tokenizer {name}: its tokenizer lacks a padding, start or end token.")
    never_in_targets = {config.pad_id, config.start_id} - {config.end_id, *other.tokenizer.target_start}
    banned = () if isinstance(other.tokenizer, BpeTokenizer) else tuple(sorted(never_in_targets))
    return replace(model, config=config, generation_config=replace(model.generation_config, banned_ids=banned))


def read_tokenizer_model(name: str) -> StoredModel:
    """The model that --tokenizer names. Its parameters aren't read, and a run needn't have any yet."""
    try:
        with connected(folder := run_path(name)):
            return read_folder(folder) if is_bucket(folder) or is_model_folder(folder) else import_without_params(name)
    except TransformerError as error:
        raise TransformerError(f"--tokenizer: {error}") from error


def check_architecture(spec: RunSpec, model: ModelConfig, name: str) -> None:
    # A preset's vocab_size says nothing of a vocabulary that came from elsewhere.
    for setting in (*ARCHITECTURE, *{"vocab_size"} & spec.overrides):
        requested = getattr(spec, setting)
        fixed = model.key_value_heads if setting == "kv_heads" else getattr(model, setting)
        if requested not in (None, fixed) and not (setting == "vocab_size" and requested > fixed):
            raise TransformerError(f"{flag(setting)} can't be {requested}: in {name} it is {fixed}.")


def _sample_pairs(spec: RunSpec, selection: Selection, size: int) -> list[tuple[int, Pair]]:
    limit = spec.max_length

    def may_fit(text: str) -> bool:
        return len(text) <= limit or (len(text) <= MAX_TOKEN_LENGTH * limit and len(text.split()) <= limit)

    def fitting() -> Iterator[tuple[int, Pair]]:
        for index, (source, target) in selection.indexed_pairs():
            if spec.pre_trains:
                for start in range(0, len(source), SOURCE_CHARACTERS_SAMPLED):
                    yield index, (source[start : start + SOURCE_CHARACTERS_SAMPLED], target)
            elif spec.corpus_tasks[index] == "translate":
                if may_fit(source) and may_fit(target):
                    yield index, (source, target)
            elif may_fit(target):
                yield index, (source[:SOURCE_CHARACTERS_SAMPLED], target)

    return sample_pairs(fitting(), size, spec.seed)


def _statistics(spec: RunSpec, sample: list[tuple[int, Pair]]) -> CorpusStatistics | None:
    """A model for the task `generate` has none, so that its sources aren't normalised."""
    if spec.run_task == "generate":
        return None
    return corpus_statistics(source for _, (source, _) in sample[:: len(sample) // STATISTICS_SAMPLE + 1])


def _train_tokenizer(spec: RunSpec, pairs: list[Pair], workers: int) -> Tokenizer:
    if spec.pre_trains:
        texts, size = [text for text, _ in pairs], (spec.vocab_size or 0) - DEFAULT_SENTINELS
        return with_sentinels(train_bpe(texts, size, spec.max_han_piece, workers))

    def train(pairs: Sequence[Pair]) -> Tokenizer:
        return train_bpe([text for pair in pairs for text in pair], spec.vocab_size or 0, spec.max_han_piece, workers)

    def characters(pairs: Sequence[Pair]) -> int:
        return sum(len(text) for pair in pairs for text in pair)

    tokenizer = train(pairs)
    limits_sources = set(spec.corpus_tasks) == {"translate"}
    fitting = pairs_that_fit(pairs, tokenizer, spec.max_length, limits_sources, workers)
    skipped_much = characters(fitting) < (1 - MAX_SKIPPED_SHARE) * characters(pairs)
    return train(fitting) if fitting and skipped_much else tokenizer


def _loses_much(tokenizer: Tokenizer, sample: list[tuple[int, Pair]]) -> bool:
    if create_extension(tokenizer) is None:
        return False
    encoded = tokenizer.encode_source([text for _, (text, _) in sample[:: len(sample) // TEXTS_CHECKED + 1]])
    unknown = sum(token == tokenizer.unknown_id for ids in encoded for token in ids)
    return unknown > MAX_UNKNOWN_TOKEN_SHARE * sum(map(len, encoded))


def _extend_vocabulary(
    model: StoredModel, spec: RunSpec, selection: Selection, prompts: list[Prompt], earlier: StoredModel | None
) -> StoredModel:
    """Add the characters that the corpus has and the model lacks. `earlier` is a past start's model, to reuse."""
    if (
        earlier
        and stored_prompt(earlier).prefix == stored_prompt(model).prefix
        and _is_extension(earlier, model.tokenizer)
    ):
        tokenizer = earlier.tokenizer
    else:
        tokenizer = _extended_tokenizer(model.tokenizer, selection, [prompt.prefix for prompt in prompts])
    model = _with_tokenizer(model, tokenizer, spec.seed)
    check_architecture(spec, model.config, "the extended model")
    return model


def with_characters(model: StoredModel, characters: set[str], seed: int) -> StoredModel:
    """Give a T5 tokens for those of the characters that it lacks, such as the line break and the braces of code."""
    if not (isinstance(model.tokenizer, T5Tokenizer) and (extension := create_extension(model.tokenizer))):
        return model
    extension.read([], [f"a{character}b" for character in sorted(characters)])
    if (tokenizer := extension.tokenizer()) is model.tokenizer:
        return model
    note_once("The targets have characters that the vocabulary lacks. --no-extend-vocabulary leaves them out.")
    return _with_tokenizer(model, tokenizer, seed)


def _is_extension(earlier: StoredModel, tokenizer: Tokenizer) -> bool:
    """The same parameters may have come with another tokenizer."""
    old = range(earlier.tokenizer.size - len(earlier.generation_config.added_rows))
    return list(map(earlier.tokenizer.piece, old)) == list(map(tokenizer.piece, range(tokenizer.size)))


def _extended_tokenizer(tokenizer: Tokenizer, selection: Selection, prefixes: list[str]) -> Tokenizer:
    extension = create_extension(tokenizer)
    if extension is None and tokenizer.unknown_id is not None:
        raise TransformerError(f"--extend-vocabulary can't add tokens to a {tokenizer.kind} vocabulary.")
    if extension is None:
        return tokenizer
    punctuation: Counter[str] = Counter()
    for pairs in chunked_by_size(selection.indexed_pairs(), lambda each: sum(map(len, each[1])), CHUNK_CHARACTERS):
        targets = [target for _, (_, target) in pairs]
        extension.read([prefixes[index] + source for index, (source, _) in pairs], targets)
        punctuation += extend.count_punctuation(targets)
    extended = extension.tokenizer()
    if not (lost := extend.lost_punctuation(extended, punctuation)):
        return extended
    if not extend.can_decode_full_width(tokenizer):
        note_once(f"Warning: the tokenizer turns {' '.join(lost)} into ASCII, so the model will write the ASCII forms.")
        return extended
    note_once(f"The tokenizer turns {' '.join(lost)} into ASCII. Decoding restores them next to Chinese or Japanese.")
    return extend.with_full_width_decoder(extended, lost)


def _with_tokenizer(model: StoredModel, tokenizer: Tokenizer, seed: int) -> StoredModel:
    """The model with an extended tokenizer, and an initial embedding for each added token."""
    added = range(model.tokenizer.size, tokenizer.size)
    if not added:
        note_once("The vocabulary already has every character of the training data, so no token was added.")
        return replace(model, tokenizer=tokenizer)
    examples = " ".join(repr(tokenizer.piece(token))[1:-1] for token in added[:MAX_CHARACTERS_LISTED])
    note_once(f"Added {plural(len(added), 'token')} to the vocabulary. The most frequent: {examples}")
    random = np.random.default_rng([seed, added.start])
    embedding = {
        name: _with_new_rows(weight, added, random) for name, weight in sorted(model.params["embedding"].items())
    }
    # Spare rows past the tokenizer's end are used first, and a model may have banned them.
    banned = tuple(token for token in model.generation_config.banned_ids if token not in added)
    return replace(
        model,
        config=replace(model.config, vocab_size=len(embedding["table"])),
        tokenizer=tokenizer,
        generation_config=replace(model.generation_config, added_rows=tuple(added), banned_ids=banned),
        params=model.params | {"embedding": embedding},
    )


def _with_new_rows(weight: Any, added: range, random: np.random.Generator) -> np.ndarray:
    """A row near the mean gets about the mean logit, far below those of the tokens that the model would write."""
    weight = np.asarray(weight)
    old = weight[: added.start : added.start // ROWS_SAMPLED + 1].astype(np.float64)
    if weight.ndim == 1:
        new = np.full(len(added), np.median(old))  # This is the bias, which may have huge values that ban tokens.
    else:
        new = old.mean(0) + NEW_ROW_STD * old.std(0) * random.standard_normal((len(added), weight.shape[1]))
    return np.concatenate([weight[: added.start], new.astype(weight.dtype), weight[added.stop :]])
