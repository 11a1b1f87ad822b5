"""Extends an imported vocabulary with the characters, the line break and the full-width punctuation that it lacks.

New characters become ordinary pieces. As added tokens, each would end a word, and a space would follow it in the
output. Only the line break is an added token, since the normalizer would turn a piece for it into a space.
"""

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
from transformer.tokenizers.base import Tokenizer
from transformer.tokenizers.families import (
    FAIRSEQ_SENTENCEPIECE_FILE,
    START_IDS_FILE,
    T5_PRE_TOKENIZER,
    T5_SENTENCEPIECE_FILE,
    M2m100Tokenizer,
    MarianTokenizer,
    T5Tokenizer,
)
from transformer.tokenizers.huggingface import (
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    AddedToken,
    Definition,
    FastTokenizer,
    read_tokenizer_config,
    with_added_tokens,
    with_definition,
)
from transformer.tokenizers.sentencepiece import FAIRSEQ_CONTROL_TOKENS, eos_post_processor

# A unigram model scores an unknown character this far below its rarest piece. A new piece gets exactly that score, so
# it is chosen only where <unk> was, and other text is tokenized as before.
UNKNOWN_PENALTY = 10.0
NEVER_CHOSEN_SCORE = -1e9
VOCAB_FILE = "vocab.json"
Files = dict[str, bytes]

ASCII_MARKS = dict(zip("，？！：；", ",?!:;", strict=True))
_LETTER = f"[{HAN_OR_KANA}]"
_CLOSING = '[”’」』》)"?!？！]'
_MARK_AFTER_LETTER = re.compile(f"(?<={_LETTER})[{''.join([*ASCII_MARKS, *ASCII_MARKS.values()])}]")


class Extension(ABC):
    """Counts the characters that a tokenizer lacks in some texts, and builds a tokenizer that has them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._missing: Counter[str] = Counter()

    def read(self, sources: Sequence[str], targets: Sequence[str]) -> None:
        self._missing.update(self._find_missing(sources, targets))

    def tokenizer(self) -> Tokenizer:
        """Return the extended tokenizer. New ids follow the old ones, most frequent first."""
        pieces = sorted(self._missing, key=lambda piece: (-self._missing[piece], piece))
        return type(self._tokenizer)(self._extend_files(pieces)) if pieces else self._tokenizer

    @abstractmethod
    def _find_missing(self, sources: Sequence[str], targets: Sequence[str]) -> Iterator[str]:
        """Yield each occurrence of a missing piece, after the tokenizer's own normalisation."""

    @abstractmethod
    def _extend_files(self, pieces: Sequence[str]) -> Files: ...


def create_extension(tokenizer: Tokenizer) -> Extension | None:
    """Return None for a tokenizer that can already encode any text, such as a byte-level one."""
    if isinstance(tokenizer, MarianTokenizer):
        return _SentencePieceExtension(tokenizer, "source.spm", "target.spm")
    if isinstance(tokenizer, M2m100Tokenizer):
        return _M2m100Extension(tokenizer)
    if isinstance(tokenizer, T5Tokenizer) and tokenizer.unknown_id is not None:
        return _T5Extension(tokenizer)
    if isinstance(tokenizer, FastTokenizer) and tokenizer.unknown_id is not None:
        return _DefinitionExtension(tokenizer)
    return None


class _DefinitionExtension(Extension):
    """Extends the vocabulary in `tokenizer.json`."""

    @functools.cached_property
    def _library_tokenizer(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_buffer(self._tokenizer.files[TOKENIZER_FILE])

    @functools.cached_property
    def _known(self) -> set[str]:
        return set(map(self._tokenizer.piece, range(self._tokenizer.size)))

    def _find_missing(self, sources: Sequence[str], targets: Sequence[str]) -> Iterator[str]:
        tokenizer = self._tokenizer
        encoded = [*tokenizer.encode_source(sources), *tokenizer.encode_target(targets)]
        for text, ids in zip([*sources, *targets], encoded, strict=True):
            if tokenizer.unknown_id in ids:
                yield from (character for character in self._normalize(text) if character not in self._known)

    def _normalize(self, text: str) -> str:
        normalizer, splitter = self._library_tokenizer.normalizer, self._library_tokenizer.pre_tokenizer
        text = normalizer.normalize_str(text) if normalizer else text
        return "".join(word for word, _ in splitter.pre_tokenize_str(text)) if splitter else text

    def _extend_files(self, pieces: Sequence[str]) -> Files:
        definition = msgspec.json.decode(self._tokenizer.files[TOKENIZER_FILE])
        _append_pieces(definition, self._tokenizer, pieces)
        return with_definition(_without_sentencepiece(self._tokenizer.files), definition)


def _append_pieces(definition: Definition, old: Tokenizer, pieces: Sequence[str]) -> None:
    vocabulary = definition["model"]["vocab"]
    # The library numbers added tokens after the vocabulary. They must join it first, or their ids would shift.
    if isinstance(vocabulary, list):
        score = min(score for _, score in vocabulary) - UNKNOWN_PENALTY
        vocabulary += [[old.piece(token), NEVER_CHOSEN_SCORE] for token in range(len(vocabulary), old.size)]
        vocabulary += [[piece, score] for piece in pieces]
    else:
        vocabulary |= {old.piece(token): token for token in sorted(set(range(old.size)) - set(vocabulary.values()))}
        vocabulary |= {piece: token for token, piece in enumerate(pieces, old.size)}


def _without_sentencepiece(files: Files) -> Files:
    """Any tool that read the SentencePiece model would get the old ids."""
    stale = (T5_SENTENCEPIECE_FILE, FAIRSEQ_SENTENCEPIECE_FILE)
    return {name: file for name, file in files.items() if name not in stale}


class _T5Extension(_DefinitionExtension):
    """Also adds a token for the line break. Only T5's files can describe its decoding to transformers."""

    _has_line_breaks = False

    def read(self, sources: Sequence[str], targets: Sequence[str]) -> None:
        super().read(sources, targets)
        self._has_line_breaks |= any("\n" in text.strip() for text in (*sources, *targets))

    def tokenizer(self) -> Tokenizer:
        extended = super().tokenizer()
        return _with_line_break(extended) if self._has_line_breaks and extended.loses_line_breaks() else extended

    def _normalize(self, text: str) -> str:
        return super()._normalize(text.replace("\n", " "))


def _with_line_break(tokenizer: Tokenizer) -> Tokenizer:
    definition = msgspec.json.decode(tokenizer.files[TOKENIZER_FILE])
    token = asdict(AddedToken(tokenizer.size, "\n"))
    _append_pieces(definition, tokenizer, [])
    definition["added_tokens"].append(token)
    files = dict(tokenizer.files)
    if listed := (settings := read_tokenizer_config(files)).get("added_tokens_decoder"):
        listed[str(tokenizer.size)] = {name: value for name, value in token.items() if name != "id"}
        files[TOKENIZER_CONFIG_FILE] = json.dumps(settings).encode()
    # The word after a line break is encoded with a space before it, like any word.
    files = _with_replacements(files, definition, tokenizer.end_id, {"\n ": "\n"})
    return T5Tokenizer(with_added_tokens(_without_sentencepiece(files)))


class _SentencePieceExtension(Extension):
    """Extends `vocab.json` and the SentencePiece models, which would merge a run of unknown characters into one."""

    def __init__(self, tokenizer: Tokenizer, *models: str) -> None:
        super().__init__(tokenizer)
        processor = _import_sentencepiece().SentencePieceProcessor
        self._models = models
        self._processors = [processor(model_proto=tokenizer.files[name]) for name in models]
        self._known = set(map(tokenizer.piece, range(tokenizer.size))) - set(FAIRSEQ_CONTROL_TOKENS)
        self._unknown: dict[str, set[str]] = {name: set() for name in models}  # The pieces that each model lacks.

    def _find_missing(self, sources: Sequence[str], targets: Sequence[str]) -> Iterator[str]:
        untagged = [self._tokenizer.split_language_tag(source)[1] for source in sources]
        for name, processor, texts in zip(self._models, self._processors, (untagged, list(targets)), strict=True):
            for piece in (piece for pieces in processor.encode(texts, out_type=str) for piece in pieces):
                token = processor.piece_to_id(piece)
                if processor.is_unknown(token) or processor.is_control(token):
                    # `vocab.json` may have the whole piece, from the other side's model.
                    parts = [*piece, piece] if len(piece) > 1 and piece in self._known else list(piece)
                    self._unknown[name].update(parts)
                    yield from parts
                elif piece not in self._known:
                    yield piece

    def _extend_files(self, pieces: Sequence[str]) -> Files:
        files = dict(self._tokenizer.files)
        for name, unknown in self._unknown.items():
            files[name] = _extend_sentencepiece(files[name], [piece for piece in pieces if piece in unknown])
        new = [piece for piece in pieces if piece not in self._known]
        return self._add_ids(files, dict(enumerate(new, self._tokenizer.size)))

    def _add_ids(self, files: Files, new: dict[int, str]) -> Files:
        table = json.loads(files[VOCAB_FILE]) | {piece: token for token, piece in new.items()}
        return files | {VOCAB_FILE: json.dumps(table).encode()}


class _M2m100Extension(_SentencePieceExtension):
    """transformers numbers M2M100's languages from the end of `vocab.json`, so that file can't grow.

    The new ids are listed as added tokens instead, and `split_special_tokens` leaves all the splitting to
    SentencePiece.
    """

    def __init__(self, tokenizer: M2m100Tokenizer) -> None:
        super().__init__(tokenizer, FAIRSEQ_SENTENCEPIECE_FILE, FAIRSEQ_SENTENCEPIECE_FILE)
        self._languages = {token: tokenizer.piece(token) for token in tokenizer.language_ids.values()}
        self._added = [each for each in tokenizer.added if each.id not in self._languages]

    def _add_ids(self, files: Files, new: dict[int, str]) -> Files:
        settings = read_tokenizer_config(files)
        custom = [each.content for each in self._added if each.content not in FAIRSEQ_CONTROL_TOKENS]
        if custom and not settings.get("split_special_tokens"):
            raise TransformerError(
                f"--extend-vocabulary can't be used on an M2M100 with added tokens, such as {custom[0]}: "
                "transformers could no longer read them whole."
            )
        table = json.loads(files[VOCAB_FILE])
        special = {table[piece]: piece for piece in FAIRSEQ_CONTROL_TOKENS} | self._languages
        listed = [AddedToken(token, piece, special=True) for token, piece in special.items()]
        listed += [*self._added, *(AddedToken(token, piece) for token, piece in new.items())]
        entries = {entry.pop("id"): entry for entry in map(asdict, listed)}
        settings |= {"added_tokens_decoder": dict(sorted(entries.items())), "split_special_tokens": True}
        if not settings.get("extra_special_tokens"):
            settings.setdefault("additional_special_tokens", list(self._languages.values()))
        return with_added_tokens(files | {TOKENIZER_CONFIG_FILE: json.dumps(settings).encode()})


def _extend_sentencepiece(contents: bytes, pieces: Sequence[str]) -> bytes:
    if not pieces:
        return contents
    proto = _import_sentencepiece(".sentencepiece_model_pb2").ModelProto.FromString(contents)
    score = min(entry.score for entry in proto.pieces) - UNKNOWN_PENALTY
    for piece in pieces:
        proto.pieces.add(piece=piece, score=score)
    return proto.SerializeToString()


def _import_sentencepiece(module: str = "") -> Any:
    return import_extra(f"sentencepiece{module}", "sentencepiece", "--extend-vocabulary with this model")


def count_punctuation(targets: Sequence[str]) -> Counter[str]:
    """Count the full-width and ASCII punctuation marks that follow a Chinese or Japanese character."""
    return Counter(_MARK_AFTER_LETTER.findall("\n".join(targets)))


def lost_punctuation(tokenizer: Tokenizer, counts: Counter[str]) -> list[str]:
    """Return the marks that are mostly full-width in the targets, but that the tokenizer turns into ASCII."""
    return [
        wide
        for wide, narrow in ASCII_MARKS.items()
        if counts[wide] > counts[narrow] and narrow in tokenizer.decode(tokenizer.encode_target([f"一{wide}"])[0])
    ]


def can_decode_full_width(original: Tokenizer) -> bool:
    """Only T5's files can describe this to transformers, and the original ids must still decode to the same text."""
    pieces = "".join(map(original.piece, range(original.size)))
    return isinstance(original, T5Tokenizer) and not re.search(_LETTER, pieces)


def with_full_width_decoder(tokenizer: Tokenizer, marks: Sequence[str]) -> Tokenizer:
    """Return a T5 tokenizer that decodes these marks as full-width next to Chinese or Japanese.

    T5's normalizer turns them into ASCII, and changing that would change the ids of other text. So the model learns the
    ASCII marks, and only the decoder changes.
    """
    definition = msgspec.json.decode(tokenizer.files[TOKENIZER_FILE])
    replacements = {_beside_letter_pattern(ASCII_MARKS[wide]): wide for wide in marks}
    return T5Tokenizer(_with_replacements(tokenizer.files, definition, tokenizer.end_id, replacements))


def _with_replacements(files: Files, definition: Definition, end_id: int, replacements: dict[str, str]) -> Files:
    """Return a T5's files with a decoder that also replaces the matches of these regular expressions."""
    steps = [{"type": "Replace", "pattern": {"Regex": old}, "content": new} for old, new in replacements.items()]
    definition["decoder"] = {"type": "Sequence", "decoders": [definition["decoder"], {"type": "Fuse"}, *steps]}

    # transformers' T5Tokenizer would use its own decoder. PreTrainedTokenizerFast follows the file, so the file must
    # also have everything else that T5Tokenizer would supply.
    definition["pre_tokenizer"] = T5_PRE_TOKENIZER
    if START_IDS_FILE not in files:
        definition["post_processor"] = eos_post_processor(end_id)
    settings = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"} | read_tokenizer_config(files)
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    return with_definition(files, definition) | {TOKENIZER_CONFIG_FILE: json.dumps(settings).encode()}


def _beside_letter_pattern(mark: str) -> str:
    after_word = rf"{_LETTER}[0-9A-Za-z:.%]*{_CLOSING}?\K[{mark}](?![0-9A-Za-z])"  # \K resets the match's start.
    return f"(?<={_LETTER}|{_LETTER}{_CLOSING})[{mark}]|[{mark}](?= ?{_LETTER})|{after_word}"
