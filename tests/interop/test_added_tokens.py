import json

import pytest

from tests.support import t5
from tests.support.marian import tokenizer_files
from transformer.tokenizers.families import import_tokenizer, make_tokenizer


def listed_in(place, first):
    """Files that add a word, and then a special token."""
    entries = [{"id": first, "content": "COVID"}, {"id": first + 1, "content": "<sep>", "special": True}]
    if place == "tokenizer.json":
        definition = json.loads(t5.tokenizer_file())
        definition["added_tokens"] += [definition["added_tokens"][0] | {"special": False} | each for each in entries]
        files = {place: definition}
    elif place == "tokenizer_config.json":
        files = {place: {"added_tokens_decoder": {entry.pop("id"): entry for entry in entries}}}
    else:
        files = {
            place: {entry["content"]: entry["id"] for entry in entries},
            "special_tokens_map.json": {"additional_special_tokens": ["<sep>"]},
        }
    return {name: json.dumps(contents).encode() for name, contents in files.items()}


@pytest.mark.parametrize(
    ("kind", "place"),
    [(kind, place) for kind in ("marian", "t5") for place in ("tokenizer_config.json", "added_tokens.json")]
    + [("t5", "tokenizer.json")],
)
def test_added_tokens_are_whole_after_an_import_and_not_in_a_released_run(kind, place):
    plain = tokenizer_files() if kind == "marian" else {"tokenizer.json": t5.tokenizer_file()}
    base = make_tokenizer(kind, plain, "plain")
    files = plain | listed_in(place, base.size)
    imported, released = import_tokenizer(kind, files, "new"), make_tokenizer(kind, files, "old")
    stored = make_tokenizer(kind, imported.files, "run")

    the, book, typed = (ids[:-1] for ids in base.encode_source(["the", "book", "</s> <pad> <unk>"]))
    (ids,) = stored.encode_source(["the COVID book<sep> </s> <pad> <unk>"])
    assert ids == [*the, base.size, *book, base.size + 1, *typed, base.end_id]
    assert stored.decode([*the, base.size, base.size + 1, *book]) == "theCOVID book"
    assert {base.size, base.size + 1} & set(stored.blank_ids()) == {base.size + 1}
    assert released.encode_source(["a<sep>"]) == base.encode_source(["a<sep>"])
    assert stored.identity() == imported.identity() != released.identity()


def test_sentinels_are_tokens_and_leave_the_identity_alone():
    files, sentinel = {"tokenizer.json": t5.tokenizer_file()}, t5.PIECES.index("<extra_id_0>")
    older_list = {"added_tokens.json": json.dumps({"<extra_id_0>": sentinel}).encode()}
    imported, released = import_tokenizer("t5", files | older_list, "new"), make_tokenizer("t5", files, "old")
    assert imported.identity() == released.identity()
    assert sentinel in imported.encode_source(["a <extra_id_0>"])[0]
    assert sentinel not in released.encode_source(["a <extra_id_0>"])[0]
