"""The tokenizer of T5 and Flan-T5, from its `tokenizer.json`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict

import tokenizers

from transformer.text.added_tokens import ImportedTokenizer


class T5Tokenizer(ImportedTokenizer):
    kind = "t5"

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        definition = json.loads(files["tokenizer.json"])
        vocabulary = definition["model"]["vocab"]
        # A token takes the spaces before it, which some of these files would otherwise make a piece of.
        gathered = {token.id: asdict(token) | {"lstrip": True} for token in self.added}
        added = {token["id"]: token for token in definition["added_tokens"]} | gathered
        self._control = {number: str(token["content"]) for number, token in added.items() if token["special"]}
        unspellable = self._control.keys() - gathered.keys()
        # A typed </s> must stay text. Words hold no spaces, so no text can spell these names.
        for number, token in sorted(added.items()):
            vocabulary += [[f"<unused {unused}>", 0.0] for unused in range(len(vocabulary), number)]
            if number in unspellable and number < len(vocabulary):
                vocabulary[number][0] = f"control {number}"
            elif number in unspellable:
                vocabulary.append([f"control {number}", 0.0])
            elif number >= len(vocabulary):
                vocabulary.append([token["content"], -1e9])  # Keeps the ids of later tokens in place.
        spellable = [token for number, token in sorted(added.items()) if number not in unspellable]
        definition |= {"added_tokens": spellable, "post_processor": None}
        definition |= {"truncation": None, "padding": None}
        self._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
        self._spaces = [token for token, (piece, _) in enumerate(vocabulary) if not piece.replace("▁", "").strip()]
        self.size = len(vocabulary)
        self.end_id = {name: token for token, name in self._control.items()}["</s>"]
        self.unknown_id = definition["model"]["unk_id"]

    def encode_source(self, texts: Sequence[str]) -> list[list[int]]:
        # SentencePiece, which the model was trained with, drops spaces at the ends. Some of these files don't.
        stripped = [text.strip() for text in texts]
        return [[*encoding.ids, self.end_id] for encoding in self._tokenizer.encode_batch_fast(stripped)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode([token for token in ids if token not in self._control]).strip()

    def piece(self, token: int) -> str:
        return self._control.get(token) or self._tokenizer.id_to_token(token) or f"<unused {token}>"

    def translates(self, prefix: str) -> bool:
        return "translat" in prefix.lower()

    def blank_ids(self) -> list[int]:
        return sorted({*self._control, *self._spaces})
