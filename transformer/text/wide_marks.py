"""Gives a T5 that is taught Chinese or Japanese their full-width punctuation.

Its normaliser turns these marks into ASCII, and other text's ids depend on that. So the model learns the ASCII marks,
and the tokenizer's decoder widens those that stand beside Chinese or Japanese.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence

import msgspec

from transformer.text.added_tokens import SETTINGS, settings_of
from transformer.text.definition import DEFINITION, with_definition
from transformer.text.from_sentencepiece import adding_end
from transformer.text.scripts import HAN_OR_KANA
from transformer.text.t5 import WORDS, T5Tokenizer
from transformer.text.tokenizer import Tokenizer

NARROW = dict(zip("，？！：；", ",?!:;", strict=True))
_LETTER = f"[{HAN_OR_KANA}]"
_CLOSING = '[”’」』》)"?!？！]'
_MARK_AFTER_LETTER = re.compile(f"(?<={_LETTER})[{''.join([*NARROW, *NARROW.values()])}]")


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
