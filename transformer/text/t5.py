"""The tokenizer of T5 and Flan-T5, from its `tokenizer.json`."""

import json
from collections.abc import Mapping, Sequence

import tokenizers

from transformer.text.tokenizer import Tokenizer


class T5Tokenizer(Tokenizer):
    kind = "t5"

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        definition = json.loads(files["tokenizer.json"])
        vocabulary, added = definition["model"]["vocab"], definition["added_tokens"]
        self._control = {token["id"]: token["content"] for token in added if token["special"]}
        # A typed </s> must stay text. Words hold no spaces, so no text can spell these names.
        for token in added:
            if token["special"] and token["id"] < len(vocabulary):
                vocabulary[token["id"]][0] = f"control {token['id']}"
            elif token["special"]:
                vocabulary.append([f"control {token['id']}", 0.0])
            elif token["id"] >= len(vocabulary):
                vocabulary.append([token["content"], -1e9])  # Keeps the ids of later tokens in place.
        definition |= {"added_tokens": [token for token in added if not token["special"]], "post_processor": None}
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

    def blank_ids(self) -> list[int]:
        return sorted({*self._control, *self._spaces})
