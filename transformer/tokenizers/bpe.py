"""The joint byte-pair vocabulary of our own runs (paper §5.1). Any text survives it unchanged."""

import json
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from transformer.text.languages import count_han
from transformer.text.normalize import CorpusStatistics, Normalizer
from transformer.tokenizers.base import Tokenizer

PAD_ID, START_ID, END_ID = 0, 1, 2
# No text can spell these: pieces never span WORD's boundaries between letters, digits and punctuation.
CONTROL_PIECES = ("<pad>", "<s>", "</s>")
BYTE_PIECES = tuple(f"<0x{byte:02X}>" for byte in range(256))
RESERVED = len(CONTROL_PIECES) + len(BYTE_PIECES)
WORD = r" ?\p{Han}+| ?[\p{L}\p{M}&&\P{Han}]+| ?\p{N}| ?[^\s\p{L}\p{M}\p{N}]+|\s+(?!\S)|\s+"
# Like the number of distinct words, a useful number of merges grows with the root of the corpus's size.
MERGES_PER_ROOT_CHARACTER = 6
LONGEST_PIECE = 32  # In characters.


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
        return self._tokenizer.decode([token for token in ids if token >= len(CONTROL_PIECES)])

    def piece(self, token: int) -> str:
        return self._tokenizer.id_to_token(token) or ""

    def blank_ids(self) -> list[int]:
        reserved = [token for token in range(RESERVED) if not self.decode([token]).strip()]
        return reserved + [token for token in range(RESERVED, self.size) if self.piece(token).isspace()]

    def normalizer(self, corpus_stats: CorpusStatistics) -> Callable[[str], str]:
        return Normalizer(corpus_stats)


def train_bpe(texts: Sequence[str], vocab_size: int, max_han_piece: int = 4) -> BpeTokenizer:
    """Learn at most `vocab_size` pieces, and fewer from a small corpus."""
    characters: Counter[str] = Counter(" ")
    for text in texts:
        characters.update(text)
    room = vocab_size - RESERVED
    # Some room is left for merges. The rarest characters are then spelt as bytes.
    alphabet = [character for character, _ in characters.most_common(room * 3 // 4)]
    merges = int(MERGES_PER_ROOT_CHARACTER * math.sqrt(characters.total()))
    learner = _around(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=min(room, len(alphabet) + merges),
        min_frequency=2,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        max_token_length=LONGEST_PIECE,
        show_progress=False,
    )
    learner.train_from_iterator(texts, trainer)
    learnt = json.loads(learner.to_str())["model"]

    # Chinese has no spaces to stop a frequent clause from becoming one piece.
    def word_sized(piece: str) -> bool:
        return count_han(piece) <= max_han_piece

    pieces = [*CONTROL_PIECES, *BYTE_PIECES, *filter(word_sized, learnt["vocab"])]
    model = models.BPE(
        vocab={piece: token for token, piece in enumerate(pieces)},
        merges=[(left, right) for left, right in learnt["merges"] if word_sized(left + right)],
        byte_fallback=True,
    )
    return BpeTokenizer({"tokenizer.json": _around(model).to_str().encode()})


def _around(model: models.Model) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(model)
    # A space in front lets a first word share its pieces with later ones, which Chinese doesn't need.
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(" "), normalizers.Replace(Regex(r"\A (?= *\p{Han})"), "")]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(WORD), "isolated")
    tokenizer.decoder = decoders.Sequence(
        [decoders.ByteFallback(), decoders.Fuse(), decoders.Replace(Regex(r"\A (?! *\p{Han})"), "")]
    )
    return tokenizer
