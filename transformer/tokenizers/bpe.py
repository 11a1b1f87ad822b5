"""The joint byte-pair encoding for models trained from scratch (paper §5.1). It is lossless for any text."""

import functools
import json
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from transformer.iterators import CHUNK_CHARACTERS, chunked_by_size
from transformer.parallel.workers import MIN_CHUNKS, call_with_threads, map_in_workers
from transformer.text.languages import count_han
from transformer.text.normalize import CorpusStatistics, Normalizer
from transformer.tokenizers.base import DEFAULT_SENTINELS, SENTINEL, Tokenizer, sentinel_name

END_ID = 2  # Padding is 0, and the start token is 1.
# No text can produce these, because the pre-tokenizer separates letters from digits and punctuation.
CONTROL_TOKENS = ("<pad>", "<s>", "</s>")
BYTE_TOKENS = tuple(f"<0x{byte:02X}>" for byte in range(256))
RESERVED_TOKENS = len(CONTROL_TOKENS) + len(BYTE_TOKENS)
SIGN_BYTES = (0xE2, 0xF0)  # In UTF-8, nearly all signs and emoji begin with one of these.
_BYTE_IDS = frozenset(range(len(CONTROL_TOKENS), RESERVED_TOKENS))
PRE_TOKENIZER_PATTERN = r" ?\p{Han}+| ?[\p{L}\p{M}&&\P{Han}]+| ?\p{N}| ?[^\s\p{L}\p{M}\p{N}]+|\s+(?!\S)|\s+"
# Like the number of distinct words, the useful number of merges grows with the square root of the corpus's size.
MERGES_PER_ROOT_CHARACTER = 6
MAX_TOKEN_LENGTH = 32  # In characters.


class BpeTokenizer(Tokenizer):
    kind = "bpe"
    end_id = END_ID

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        self._tokenizer = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
        self.size = self._tokenizer.get_vocab_size()

    def encode_source(self, texts: Sequence[str]) -> list[list[int]]:
        return [[*encoding.ids, END_ID] for encoding in self._tokenizer.encode_batch_fast(list(texts))]

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode([token for token in ids if token >= len(CONTROL_TOKENS)])

    def decode_outputs(self, outputs: Sequence[Sequence[int]]) -> list[str]:
        return self._tokenizer.decode_batch([list(filter(len(CONTROL_TOKENS).__le__, ids)) for ids in outputs])

    @property
    def fallback_ids(self) -> frozenset[int]:
        return _BYTE_IDS

    def lacks(self, ids: Sequence[int]) -> bool:
        return not _BYTE_IDS.isdisjoint(ids) and not self._untrained_bytes.isdisjoint(ids)

    @functools.cached_property
    def _untrained_bytes(self) -> frozenset[int]:
        """If the corpus had more characters than the alphabet has room for, the model has learnt to read bytes."""
        alphabet = sum(len(piece) == 1 for piece in self._tokenizer.get_vocab())
        is_full = alphabet >= _alphabet_room(self.size - len(self.sentinels))
        return frozenset(len(CONTROL_TOKENS) + byte for byte in SIGN_BYTES) if is_full else _BYTE_IDS

    def piece(self, token: int) -> str:
        return self._tokenizer.id_to_token(token) or ""

    def blank_ids(self) -> list[int]:
        reserved = [token for token in range(RESERVED_TOKENS) if not self.decode([token]).strip()]
        return reserved + [token for token in range(RESERVED_TOKENS, self.size) if self.piece(token).isspace()]

    def normalizer(self, corpus_stats: CorpusStatistics) -> Callable[[str], str]:
        return Normalizer(corpus_stats)


def train_bpe(texts: Sequence[str], vocab_size: int, max_han_piece: int = 4, workers: int = 1) -> BpeTokenizer:
    """Learn at most `vocab_size` tokens, and fewer from a small corpus. The workers don't change the result."""
    characters: Counter[str] = Counter(" ")
    for counts in map_in_workers(Counter, map("".join, chunked_by_size(texts, len, CHUNK_CHARACTERS)), workers):
        characters.update(counts)
    room = vocab_size - RESERVED_TOKENS
    alphabet = [character for character, _ in characters.most_common(_alphabet_room(vocab_size))]
    merges = int(MERGES_PER_ROOT_CHARACTER * math.sqrt(characters.total()))
    learn = functools.partial(_learn_merges, alphabet=alphabet, vocab_size=min(room, len(alphabet) + merges))
    learned = call_with_threads(learn, texts, workers if characters.total() > MIN_CHUNKS * CHUNK_CHARACTERS else 1)

    # Chinese has no spaces to stop a frequent clause from becoming one token.
    def is_word_sized(piece: str) -> bool:
        return count_han(piece) <= max_han_piece

    pieces = [*CONTROL_TOKENS, *BYTE_TOKENS, *filter(is_word_sized, learned["vocab"])]
    model = models.BPE(
        vocab={piece: token for token, piece in enumerate(pieces)},
        merges=[(left, right) for left, right in learned["merges"] if is_word_sized(left + right)],
        byte_fallback=True,
    )
    return BpeTokenizer({"tokenizer.json": _build_tokenizer(model).to_str().encode()})


def with_sentinels(tokenizer: Tokenizer) -> BpeTokenizer:
    """Add T5's sentinels to one of our vocabularies. In a text, each takes the place of words and the space before."""
    definition = json.loads(tokenizer.files["tokenizer.json"])
    definition["model"]["vocab"] |= {sentinel_name(each): tokenizer.size + each for each in range(DEFAULT_SENTINELS)}
    definition["model"]["ignore_merges"] = True  # No merges lead to a sentinel, so it must be looked up whole.
    extended, sentinel = tokenizers.Tokenizer.from_str(json.dumps(definition)), SENTINEL.pattern
    extended.normalizer = normalizers.Sequence([*_normalizers(), normalizers.Replace(Regex(f" (?={sentinel})"), "")])
    patterns = sentinel, f"{sentinel}|{PRE_TOKENIZER_PATTERN}"
    extended.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(each), "isolated") for each in patterns]
    )
    return BpeTokenizer({"tokenizer.json": extended.to_str().encode()})


def _learn_merges(texts: Sequence[str], alphabet: list[str], vocab_size: int) -> dict[str, Any]:
    learner = _build_tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        max_token_length=MAX_TOKEN_LENGTH,
        show_progress=False,
    )
    learner.train_from_iterator(texts, trainer)
    return json.loads(learner.to_str())["model"]


def _alphabet_room(vocab_size: int) -> int:
    """A quarter of the vocabulary is left for merges. Characters that don't fit are encoded as bytes."""
    return (vocab_size - RESERVED_TOKENS) * 3 // 4


def _normalizers() -> list[normalizers.Normalizer]:
    """A leading space gives the first word the same tokens as later words. Chinese doesn't need it."""
    return [normalizers.Prepend(" "), normalizers.Replace(Regex(r"\A (?= *\p{Han})"), "")]


def _build_tokenizer(model: models.Model) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence(_normalizers())
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(PRE_TOKENIZER_PATTERN), "isolated")
    tokenizer.decoder = decoders.Sequence(
        [decoders.ByteFallback(), decoders.Fuse(), decoders.Replace(Regex(r"\A (?! *\p{Han})"), "")]
    )
    return tokenizer
