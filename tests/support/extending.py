"""Each kind of imported tokenizer, and text that none of them can spell."""

import json

from tests.support import marian, t5, tokenizer_files
from transformer.tokenizers.extend import create_extension
from transformer.tokenizers.families import import_tokenizer

KINDS = ("t5", "spiece", "marian", "nllb", "m2m100", "mbart")
SOURCES = ["ფიქრი the house", "the Жук"]
TARGETS = ["Жёлтый жук ещё жужжит", "鲸鱼喜欢Tom。 龘 龘龘", "щ ＡЩ"]
NORMALISED = [*TARGETS[:2], "щ AЩ"]


def files_of(kind):
    if kind == "t5":
        return {"tokenizer.json": t5.tokenizer_file()}
    if kind == "marian":
        return marian.tokenizer_files()
    if kind == "spiece":
        file, _ = tokenizer_files._sentencepiece(pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
        return {"spiece.model": file, "tokenizer_config.json": json.dumps({"extra_ids": 3}).encode()}
    return tokenizer_files.files(kind)


def original(kind, files=None):
    return import_tokenizer("t5" if kind == "spiece" else kind, files or files_of(kind), kind)


def extended(tokenizer, sources=SOURCES, targets=TARGETS):
    extension = create_extension(tokenizer)
    extension.read(sources, targets)
    return extension.tokenizer()
