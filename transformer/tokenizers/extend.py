"""Extends an imported vocabulary with the characters and the full-width punctuation that it lacks."""

import functools
import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import msgspec
import tokenizers

from transformer.errors import TransformerError, import_extra
from transformer.text.languages import HAN_OR_KANA
from transformer.tokenizers import families
from transformer.tokenizers.base import Tokenizer
from transformer.tokenizers.families import WORDS, M2m100Tokenizer, MarianTokenizer, T5Tokenizer
from transformer.tokenizers.huggingface import (
    DEFINITION,
    SETTINGS,
    AddedToken,
    FastTokenizer,
    settings_of,
    with_added_tokens,
    with_definition,
)
from transformer.tokenizers.sentencepiece import FAIRSEQ_CONTROL, adding_end

# A unigram model scores an unknown character this far below its rarest piece. A new piece gets just that score, so it
# is chosen only where <unk> was, and other text is cut as before.
UNKNOWN_PENALTY = 10.0
NEVER_CHOSEN = -1e9
TABLE = "vocab.json"
Files = dict[str, bytes]

NARROW = dict(zip("，？！：；", ",?!:;", strict=True))
_LETTER = f"[{HAN_OR_KANA}]"
_CLOSING = '[”’」』》)"?!？！]'
_MARK_AFTER_LETTER = re.compile(f"(?<={_LETTER})[{''.join([*NARROW, *NARROW.values()])}]")


# Finds the characters that an imported vocabulary lacks, and adds them to its files.
# They become ordinary pieces. As added tokens, each would end a word, and a space would follow it in the output.


class Extension(ABC):
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lacking: Counter[str] = Counter()

    def read(self, sources: Sequence[str], targets: Sequence[str]) -> None:
        self._lacking.update(self._lacking_in(sources, targets))

    def tokenizer(self) -> Tokenizer:
        """With all that was lacking in the texts that were read. New ids follow the old, the commonest first."""
        pieces = sorted(self._lacking, key=lambda piece: (-self._lacking[piece], piece))
        return type(self._tokenizer)(self._files_with(pieces)) if pieces else self._tokenizer

    @abstractmethod
    def _lacking_in(self, sources: Sequence[str], targets: Sequence[str]) -> Iterator[str]:
        """Each occurrence, as the tokenizer's own normalising leaves it."""

    @abstractmethod
    def _files_with(self, pieces: Sequence[str]) -> Files: ...


def extension_of(tokenizer: Tokenizer) -> Extension | None:
    """There is none for a tokenizer that spells any text, in bytes if need be."""
    if isinstance(tokenizer, MarianTokenizer):
        return _TableExtension(tokenizer, "source.spm", "target.spm")
    if isinstance(tokenizer, M2m100Tokenizer):
        return _M2m100Extension(tokenizer)
    if isinstance(tokenizer, FastTokenizer) and tokenizer.unknown_id is not None:
        return _DefinitionExtension(tokenizer)
    return None


class _DefinitionExtension(Extension):
    @functools.cached_property
    def _steps(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_buffer(self._tokenizer.files[DEFINITION])

    @functools.cached_property
    def _known(self) -> set[str]:
        return set(map(self._tokenizer.piece, range(self._tokenizer.size)))

    def _lacking_in(self, sources: Sequence[str], targets: Sequence[str]) -> Iterator[str]:
        tokenizer = self._tokenizer
        encoded = [*tokenizer.encode_source(sources), *tokenizer.encode_target(targets)]
        for text, ids in zip([*sources, *targets], encoded, strict=True):
            if tokenizer.unknown_id in ids:
                yield from (character for character in self._normalised(text) if character not in self._known)

    def _normalised(self, text: str) -> str:
        normalizer, splitter = self._steps.normalizer, self._steps.pre_tokenizer
        text = normalizer.normalize_str(text) if normalizer else text
        return "".join(word for word, _ in splitter.pre_tokenize_str(text)) if splitter else text

    def _files_with(self, pieces: Sequence[str]) -> Files:
        old = self._tokenizer
        definition = msgspec.json.decode(old.files[DEFINITION])
        vocabulary = definition["model"]["vocab"]
        # An added token that isn't among the pieces takes the next id after them, so it must first join them.
        if isinstance(vocabulary, list):
            score = min(score for _, score in vocabulary) - UNKNOWN_PENALTY
            vocabulary += [[old.piece(token), NEVER_CHOSEN] for token in range(len(vocabulary), old.size)]
            vocabulary += [[piece, score] for piece in pieces]
        else:
            vocabulary |= {old.piece(token): token for token in sorted(set(range(old.size)) - set(vocabulary.values()))}
            vocabulary |= {piece: token for token, piece in enumerate(pieces, old.size)}
        # Whoever read the SentencePiece model would get the old ids.
        stale = (families.T5_SENTENCEPIECE, families.FAIRSEQ_SENTENCEPIECE)
        return with_definition({name: file for name, file in old.files.items() if name not in stale}, definition)


class _TableExtension(Extension):
    """A piece must be in a SentencePiece model, which joins unknown characters into one, and in the table of ids."""

    def __init__(self, tokenizer: Tokenizer, *models: str) -> None:
        super().__init__(tokenizer)
        processor = _sentencepiece().SentencePieceProcessor
        self._models = models
        self._processors = [processor(model_proto=tokenizer.files[name]) for name in models]
        self._known = set(map(tokenizer.piece, range(tokenizer.size))) - set(FAIRSEQ_CONTROL)
        self._uncut: dict[str, set[str]] = {name: set() for name in models}  # What each model doesn't know.

    def _lacking_in(self, sources: Sequence[str], targets: Sequence[str]) -> Iterator[str]:
        untagged = [self._tokenizer.split_language_tag(source)[1] for source in sources]
        for name, processor, texts in zip(self._models, self._processors, (untagged, list(targets)), strict=True):
            for piece in (piece for pieces in processor.encode(texts, out_type=str) for piece in pieces):
                token = processor.piece_to_id(piece)
                if processor.is_unknown(token) or processor.is_control(token):
                    # The table may have the whole of it, from the other side's model.
                    parts = [*piece, piece] if len(piece) > 1 and piece in self._known else list(piece)
                    self._uncut[name].update(parts)
                    yield from parts
                elif piece not in self._known:
                    yield piece

    def _files_with(self, pieces: Sequence[str]) -> Files:
        files = dict(self._tokenizer.files)
        for name, uncut in self._uncut.items():
            files[name] = _model_with(files[name], [piece for piece in pieces if piece in uncut])
        new = [piece for piece in pieces if piece not in self._known]
        return self._with_ids(files, dict(enumerate(new, self._tokenizer.size)))

    def _with_ids(self, files: Files, new: dict[int, str]) -> Files:
        table = json.loads(files[TABLE]) | {piece: token for token, piece in new.items()}
        return files | {TABLE: json.dumps(table).encode()}


class _M2m100Extension(_TableExtension):
    """transformers numbers the languages from the table's end, so the table can't grow.

    The new ids are listed as added tokens instead, with the setting that leaves all the cutting to SentencePiece.
    """

    def __init__(self, tokenizer: M2m100Tokenizer) -> None:
        super().__init__(tokenizer, families.FAIRSEQ_SENTENCEPIECE, families.FAIRSEQ_SENTENCEPIECE)
        self._languages = {token: tokenizer.piece(token) for token in tokenizer.language_ids.values()}
        self._added = [each for each in tokenizer.added if each.id not in self._languages]

    def _with_ids(self, files: Files, new: dict[int, str]) -> Files:
        settings = settings_of(files)
        typed = [each.content for each in self._added if each.content not in FAIRSEQ_CONTROL]
        if typed and not settings.get("split_special_tokens"):
            raise TransformerError(
                f"--extend-vocabulary can't be used on an M2M100 with added tokens, such as {typed[0]}: "
                "transformers could no longer read them whole."
            )
        table = json.loads(files[TABLE])
        special = {table[piece]: piece for piece in FAIRSEQ_CONTROL} | self._languages
        listed = [AddedToken(token, piece, special=True) for token, piece in special.items()]
        listed += [*self._added, *(AddedToken(token, piece) for token, piece in new.items())]
        entries = {entry.pop("id"): entry for entry in map(asdict, listed)}
        settings |= {"added_tokens_decoder": dict(sorted(entries.items())), "split_special_tokens": True}
        if not settings.get("extra_special_tokens"):
            settings.setdefault("additional_special_tokens", list(self._languages.values()))
        return with_added_tokens(files | {SETTINGS: json.dumps(settings).encode()})


def _model_with(contents: bytes, pieces: Sequence[str]) -> bytes:
    if not pieces:
        return contents
    proto = _sentencepiece(".sentencepiece_model_pb2").ModelProto.FromString(contents)
    score = min(entry.score for entry in proto.pieces) - UNKNOWN_PENALTY
    for piece in pieces:
        proto.pieces.add(piece=piece, score=score)
    return proto.SerializeToString()


def _sentencepiece(module: str = "") -> Any:
    return import_extra(f"sentencepiece{module}", "sentencepiece", "--extend-vocabulary with this model")


# Gives a T5 that is taught Chinese or Japanese their full-width punctuation.
# Its normaliser turns these marks into ASCII, and other text's ids depend on that. So the model learns the ASCII marks,
# and the tokenizer's decoder widens those that stand beside Chinese or Japanese.


def count_marks(targets: Sequence[str]) -> Counter[str]:
    """Both forms of each, where they follow Chinese or Japanese."""
    return Counter(_MARK_AFTER_LETTER.findall("\n".join(targets)))


def lost_marks(tokenizer: Tokenizer, counts: Counter[str]) -> list[str]:
    """Those that the targets mostly write wide, and that come back from the tokenizer as ASCII."""
    return [
        wide
        for wide, narrow in NARROW.items()
        if counts[wide] > counts[narrow] and narrow in tokenizer.decode(tokenizer.encode_target([f"一{wide}"])[0])
    ]


def can_widen(original: Tokenizer) -> bool:
    """Only T5's files can say so to transformers. And what the original's own ids spell must not change."""
    pieces = "".join(map(original.piece, range(original.size)))
    return isinstance(original, T5Tokenizer) and not re.search(_LETTER, pieces)


def widening(tokenizer: Tokenizer, marks: Sequence[str]) -> Tokenizer:
    definition = msgspec.json.decode(tokenizer.files[DEFINITION])
    rules = [{"type": "Replace", "pattern": {"Regex": _beside_letter(NARROW[wide])}, "content": wide} for wide in marks]
    definition["decoder"] = {"type": "Sequence", "decoders": [definition["decoder"], {"type": "Fuse"}, *rules]}

    # transformers' T5Tokenizer would bring its own decoder. The general class follows the file, which must then hold
    # all else that T5Tokenizer brings.
    definition |= {"post_processor": adding_end(tokenizer.end_id), "pre_tokenizer": WORDS}
    settings = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"} | settings_of(tokenizer.files)
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    return T5Tokenizer(with_definition(tokenizer.files, definition) | {SETTINGS: json.dumps(settings).encode()})


def _beside_letter(mark: str) -> str:
    after_word = rf"{_LETTER}[0-9A-Za-z:.%]*{_CLOSING}?\K[{mark}](?![0-9A-Za-z])"  # \K starts the match anew.
    return f"(?<={_LETTER}|{_LETTER}{_CLOSING})[{mark}]|[{mark}](?= ?{_LETTER})|{after_word}"
