import json

import pytest
import tokenizers

from tests.support import runs, tokenizer_files
from tests.support.extending import KINDS, NORMALISED, SOURCES, TARGETS, extended, files_of, original
from transformer import TransformerError
from transformer.tokenizers import extend
from transformer.tokenizers.extend import create_extension
from transformer.tokenizers.families import make_tokenizer

USUAL = [*runs.SOURCES[:50], *runs.TARGETS[:50], *tokenizer_files.SENTENCES, "a </s> <extra_id_0> <mask> b"]


@pytest.mark.parametrize("kind", KINDS)
def test_new_characters_round_trip_and_old_ids_are_unchanged(kind):
    old = original(kind)
    halfway = extended(old, SOURCES[:1], TARGETS[:1])
    new = make_tokenizer(old.kind, extended(halfway).files, "stored")
    assert old.unknown_id in old.encode_target(TARGETS)[0]
    assert not any(new.unknown_id in ids for ids in new.encode_source(SOURCES) + new.encode_target(TARGETS))
    assert list(map(new.decode, new.encode_target(TARGETS))) == (TARGETS if kind == "t5" else NORMALISED)

    assert old.size < halfway.size < new.size
    assert all(new.piece(token) == halfway.piece(token) for token in range(halfway.size))
    assert all(new.piece(token) == old.piece(token) for token in range(old.size))
    assert (new.languages, new.blank_ids()) == (old.languages, old.blank_ids())
    compared = 0
    for encode in ("encode_source", "encode_target"):
        for before, after in zip(getattr(old, encode)(USUAL), getattr(new, encode)(USUAL), strict=True):
            if old.unknown_id not in before:
                compared += 1
                assert before == after
    assert compared > 50
    assert extended(new) is new


def test_a_new_token_is_used_only_in_place_of_unk():
    pieces = [("<pad>", 0), ("</s>", 0), ("<unk>", 0), ("▁", -1), ("a", -9), ("bж", -9), ("ab", -1)]
    inner = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=2))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    old = original("t5", {"tokenizer.json": inner.to_str().encode()})
    assert extended(old, [], ["ж"]).encode_target(["abж", "ж"]) == [[3, 4, 5, 1], [3, 7, 1]]


def test_marian_gets_ids_for_pieces_that_its_vocabulary_lacks_and_none_for_a_tag():
    files = files_of("marian")
    table = json.loads(files["vocab.json"])
    table["gone"] = table.pop("▁the")
    old = original("marian", files | {"vocab.json": json.dumps(table).encode()})
    new = extended(old, [">>xx<< the"], [])
    assert (new.size, new.encode_source(["the"])) == (old.size + 1, [[old.size, 0]])


@pytest.mark.parametrize("name", ["bart", "mt5"])
def test_a_tokenizer_with_byte_tokens_needs_no_extension(name):
    tokenizer = original(tokenizer_files.KINDS[name], tokenizer_files.files(name))
    assert create_extension(tokenizer) is None or extended(tokenizer) is tokenizer


def test_an_m2m100_whose_added_tokens_transformers_would_lose_is_refused():
    added = {"added_tokens.json": json.dumps({"COVID": tokenizer_files.size("m2m100")}).encode()}
    with pytest.raises(TransformerError, match="such as COVID"):
        extended(original("m2m100", files_of("m2m100") | added))


def test_marks_are_widened_only_beside_chinese():
    texts = ["鲸，鱼？！", "Tom，鲸说：“鱼”，Tom", "鲸 10:30, or 1,000?", "Yes, Tom!"]
    marks = extend.count_punctuation([*texts, "鲸;鱼;鲸；"])
    narrow = extended(original("spiece"), [], texts)
    assert extend.lost_punctuation(narrow, marks) == list("，？：")
    wide = extend.with_full_width_decoder(narrow, "，？：！")
    assert wide.encode_target(texts) == narrow.encode_target(texts)
    assert list(map(wide.decode, wide.encode_target(texts))) == texts
    assert [extend.can_decode_full_width(original(kind)) for kind in ("t5", "spiece", "marian")] == [True, False, False]


@pytest.mark.parametrize("kind", ["t5", "spiece"])
def test_a_t5_gains_a_line_break_that_survives_encoding_and_storing(kind):
    texts = ["the house\nthe cat\n\nЖук\n", "\nthe\nhouse"]
    old = original(kind)
    new = make_tokenizer("t5", extended(old, [], texts).files, "stored")
    assert (old.loses_line_breaks(), new.loses_line_breaks()) == (True, False)
    assert list(map(new.decode, new.encode_target(texts))) == texts
    assert new.encode_source(["the house"]) == old.encode_source(["the house"])
    assert new.piece(new.size - 1) == "\n" and new.size - 1 in new.blank_ids()
    assert extended(new, [], texts) is new
    later = extended(new, [], ["the\nщ"])
    assert later.decode(later.encode_target(["the\nщ"])[0]) == "the\nщ" and later.piece(new.size - 1) == "\n"
