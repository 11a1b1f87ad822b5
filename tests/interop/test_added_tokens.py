import json

import pytest

from tests.support import t5
from tests.support.marian import tokenizer_files
from transformer.tokenizers.families import import_tokenizer, make_tokenizer


def added_token_files(file_name, first):
    """Return tokenizer files that add a word, and then a special token."""
    entries = [{"id": first, "content": "COVID"}, {"id": first + 1, "content": "<sep>", "special": True}]
    if file_name == "tokenizer.json":
        definition = json.loads(t5.tokenizer_file())
        definition["added_tokens"] += [definition["added_tokens"][0] | {"special": False} | each for each in entries]
        files = {file_name: definition}
    elif file_name == "tokenizer_config.json":
        files = {file_name: {"added_tokens_decoder": {entry.pop("id"): entry for entry in entries}}}
    else:
        files = {
            file_name: {entry["content"]: entry["id"] for entry in entries},
            "special_tokens_map.json": {"additional_special_tokens": ["<sep>"]},
        }
    return {name: json.dumps(contents).encode() for name, contents in files.items()}


@pytest.mark.parametrize(
    ("kind", "file_name"),
    [(kind, file_name) for kind in ("marian", "t5") for file_name in ("tokenizer_config.json", "added_tokens.json")]
    + [("t5", "tokenizer.json")],
)
def test_added_tokens_are_single_tokens_after_an_import_but_not_in_an_old_run(kind, file_name):
    plain = tokenizer_files() if kind == "marian" else {"tokenizer.json": t5.tokenizer_file()}
    original = make_tokenizer(kind, plain, "plain")
    files = plain | added_token_files(file_name, original.size)
    imported, legacy = import_tokenizer(kind, files, "new"), make_tokenizer(kind, files, "old")
    stored = make_tokenizer(kind, imported.files, "run")

    the, book, typed = (ids[:-1] for ids in original.encode_source(["the", "book", "</s> <pad> <unk>"]))
    (ids,) = stored.encode_source(["the COVID book<sep> </s> <pad> <unk>"])
    assert ids == [*the, original.size, *book, original.size + 1, *typed, original.end_id]
    assert stored.decode([*the, original.size, original.size + 1, *book]) == "theCOVID book"
    assert {original.size, original.size + 1} & set(stored.blank_ids()) == {original.size + 1}
    assert legacy.encode_source(["a<sep>"]) == original.encode_source(["a<sep>"])
    assert stored.identity() == imported.identity() != legacy.identity()


def test_sentinels_are_tokens_and_leave_the_identity_alone():
    files, sentinel = {"tokenizer.json": t5.tokenizer_file()}, t5.PIECES.index("<extra_id_0>")
    legacy_list = {"added_tokens.json": json.dumps({"<extra_id_0>": sentinel}).encode()}
    imported, legacy = import_tokenizer("t5", files | legacy_list, "new"), make_tokenizer("t5", files, "old")
    assert imported.identity() == legacy.identity()
    assert sentinel in imported.encode_source(["a <extra_id_0>"])[0]
    assert sentinel not in legacy.encode_source(["a <extra_id_0>"])[0]
