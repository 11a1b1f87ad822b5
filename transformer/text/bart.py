"""The tokenizer of BART: byte-level BPE, with `<s>` before each text."""

from collections.abc import Mapping
from dataclasses import asdict

import msgspec

from transformer.text.added_tokens import SETTINGS, AddedToken, settings_of
from transformer.text.definition import DEFINITION, DefinedTokenizer, Definition, with_definition
from transformer.text.from_sentencepiece import FAIRSEQ_CONTROL

MASK = "<mask>"
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


class BartTokenizer(DefinedTokenizer):
    kind = "bart"
    file_choices = ((DEFINITION,), ("vocab.json", "merges.txt"))
    space_marks = "ĉĊċČčĜĝĞğĠÂłħ"  # The bytes of ASCII's and Latin-1's spaces.

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        self.source_start = self.target_start = (self._control_ids["<s>"],)

    def readable_piece(self, token: int) -> str:
        """The vocabulary spells a space as Ġ, and é as Ã©."""
        return self.piece(token) if token in self._hidden else self._tokenizer.decode([token]) or self.piece(token)

    @classmethod
    def completed(cls, files: Mapping[str, bytes], rows: int | None) -> Mapping[str, bytes]:
        # In transformers this setting, and not the definition, decides.
        adds_space = bool(settings_of(files).get("add_prefix_space"))
        definition = msgspec.json.decode(files[DEFINITION]) if DEFINITION in files else _from_merges(files)
        if definition["model"]["vocab"].get(MASK, -1) == rows:
            return cls.completed(_without_mask(files, definition), rows)
        if DEFINITION in files and definition["pre_tokenizer"].get("add_prefix_space", adds_space) == adds_space:
            return files
        return with_definition(files, definition | {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": adds_space}})


def _without_mask(files: Mapping[str, bytes], definition: Definition) -> dict[str, bytes]:
    """For bart-large-cnn and its descendants, whose tables end just before it."""
    token = definition["model"]["vocab"].pop(MASK)
    added = [entry for entry in definition["added_tokens"] if entry["id"] != token]
    kept = {name: contents for name, contents in files.items() if name not in ("vocab.json", "merges.txt")}
    if (settings := settings_of(files)).get("added_tokens_decoder", {}).pop(str(token), None):
        kept[SETTINGS] = msgspec.json.encode(settings)
    return with_definition(kept, {"pre_tokenizer": BYTE_LEVEL} | definition | {"added_tokens": added})


def _from_merges(files: Mapping[str, bytes]) -> Definition:
    ids = msgspec.json.decode(files["vocab.json"], type=dict[str, int])
    lines = files["merges.txt"].decode().splitlines()
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    special = [name for name in (*FAIRSEQ_CONTROL, MASK) if name in ids]
    added = [asdict(AddedToken(ids[name], name, special=True, lstrip=name == MASK)) for name in special]
    model = {"type": "BPE", "vocab": ids, "merges": merges}
    ends: Definition = {"type": "RobertaProcessing", "cls": ("<s>", ids["<s>"]), "sep": ("</s>", ids["</s>"])}
    ends |= {"trim_offsets": True, "add_prefix_space": False}
    return {"version": "1.0", "added_tokens": added, "post_processor": ends, "decoder": BYTE_LEVEL, "model": model}
