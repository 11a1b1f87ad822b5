"""The tokenizers of the multilingual families and of BART, against SentencePiece and the tokenizers library."""

import json

import pytest
import sentencepiece
import tokenizers

from tests.support.tokenizer_files import KINDS, SENTENCES, files, size
from transformer import TransformerError
from transformer.tokenizers.families import MBART_50, NLLB_200, import_tokenizer, make_tokenizer
from transformer.tracing.recording import token_labels

CONTROL_TEXT = "a <s> </s> <pad> <unk> deu_Latn de_DE __de__ <0x41>"


def imported(name, without=(), rows=None, **settings):
    selected = {file: contents for file, contents in files(name).items() if file not in without}
    if settings:
        selected["tokenizer_config.json"] = json.dumps(settings).encode()
    return import_tokenizer(KINDS[name], selected, name, rows)


def processor(name):
    (model,) = (contents for file, contents in files(name).items() if file.endswith(".model"))
    return sentencepiece.SentencePieceProcessor(model_proto=model)


@pytest.mark.parametrize(
    ("name", "without", "source", "target"),
    [
        ("nllb", (), ["eng_Latn"], ["deu_Latn"]),
        ("nllb", ("tokenizer.json",), ["eng_Latn"], ["deu_Latn"]),
        ("m2m100", (), ["__en__"], ["__de__"]),
        ("mbart", (), ["en_XX"], ["de_DE"]),
        ("mt5", (), [], []),
        ("madlad", (), ["▁", "<2de>"], []),
    ],
)
def test_tokens_match_sentencepiece_after_the_language_token(name, without, source, target):
    stored = imported(name, without)
    tokenizer, theirs = make_tokenizer(stored.kind, stored.files, "run").for_languages("en", "de"), processor(name)
    texts = SENTENCES + ["Das 龘 und 🙂"] * (KINDS[name] == "t5")
    for encode, start in ((tokenizer.encode_source, source), (tokenizer.encode_target, target)):
        for text, ids in zip(texts, encode(texts), strict=True):
            assert [tokenizer.piece(token) for token in ids] == [*start, *theirs.encode(text, out_type=str), "</s>"]
    assert list(map(tokenizer.decode, tokenizer.encode_target(texts))) == theirs.decode(theirs.encode(texts))


@pytest.mark.parametrize("without", [(), ("tokenizer.json",)])
def test_bart_is_read_from_either_form_of_its_files(without):
    ours, theirs = imported("bart", without), tokenizers.Tokenizer.from_buffer(files("bart")["tokenizer.json"])
    texts = [*SENTENCES, " Two  spaces and a <mask>. ", "🙂"]
    assert ours.encode_source(texts) == ours.encode_target(texts) == [theirs.encode(text).ids for text in texts]
    assert list(map(ours.decode, ours.encode_target(SENTENCES))) == SENTENCES
    assert "".join(token_labels(ours, ours.encode_source(["The house."])[0])) == "<s>The▁house.</s>"


@pytest.mark.parametrize("name", KINDS)
def test_control_tokens_are_text_in_input_and_blank_in_output(name):
    tokenizer = imported(name).for_languages("en", "de")
    assert tokenizer.decode(tokenizer.encode_target([CONTROL_TEXT])[0]) == CONTROL_TEXT
    assert tokenizer.size == size(name)
    assert tokenizer.blank_ids() == [token for token in range(size(name)) if not tokenizer.decode([token]).strip()]


@pytest.mark.parametrize("name", KINDS)
def test_a_replacement_character_marks_an_unknown_token_in_an_output(name):
    tokenizer = imported(name).for_languages("en", "de")
    (ids,) = tokenizer.encode_target(["The house."])
    assert tokenizer.decode_output(ids) == "The house."
    if tokenizer.unknown_id is not None:
        assert tokenizer.decode_output([*ids[:-1], tokenizer.unknown_id, ids[-1]]) == "The house.\ufffd"


def test_no_merge_makes_a_control_token():
    definition = json.loads(files("nllb")["tokenizer.json"])
    definition["model"]["vocab"]["s>"] = size("nllb")
    definition["model"]["merges"][:0] = [["s", ">"], ["<", "s>"]]
    tokenizer = import_tokenizer("nllb", {"tokenizer.json": json.dumps(definition).encode()}, "nllb")
    assert [tokenizer.piece(token) for token in tokenizer.encode_source(["<s>"])[0]] == ["▁", "<", "s>", "</s>"]


def test_madlads_unknown_token_is_not_the_one_that_transformers_saves():
    definition = json.loads(imported("madlad").files["tokenizer.json"])
    definition["model"] |= {"unk_id": 2, "byte_fallback": False}
    tokenizer = import_tokenizer("t5", {"tokenizer.json": json.dumps(definition).encode()}, "madlad")
    assert (tokenizer.unknown_id, tokenizer.encode_source(["a龘"])[0][-2:]) == (0, [0, 2])


def test_languages_follow_the_pieces_in_the_published_order_unless_the_files_give_their_ids():
    first = processor("nllb").get_piece_size() + 1
    assert imported("nllb", ["tokenizer.json"]).language_ids["eng_Latn"] == first + 46  # 256,047 in NLLB-200.
    assert imported("mbart").language_ids["en_XX"] == processor("mbart").get_piece_size() + 4  # 250,004 in mBART-50.
    names = [*NLLB_200, "<mask>", "tyv_Cyrl"][::-1]
    listed = {token: {"content": name, "special": True} for token, name in enumerate(names, first)}
    assert imported("nllb", ["tokenizer.json"], added_tokens_decoder=listed).for_languages(
        "tyv", None
    ).source_start == (first,)


@pytest.mark.parametrize(("spare", "sentinels"), [(128, 100), (12, 0)])
def test_a_lone_spiece_model_gets_sentinels_if_the_model_has_rows_for_them(spare, sentinels):
    tokenizer = imported("mt5", ["tokenizer_config.json"], rows=size("mt5") + spare)
    assert tokenizer.size == size("mt5") + sentinels
    assert (tokenizer.encode_source(["<extra_id_0>"]) == [[tokenizer.size - 1, 1]]) == bool(sentinels)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("nllb", {"legacy_behaviour": True}, "legacy_behaviour = true isn't supported"),
        ("mbart", {"tokenizer_class": "MBartTokenizer"}, "mBART-25"),
        ("mbart", {"rows": -len(MBART_50[25:])}, "mBART-25"),
        ("m2m100", {"language_codes": "other"}, "language_codes"),
    ],
)
def test_a_tokenizer_with_unsupported_settings_is_refused(name, settings, message):
    with pytest.raises(TransformerError, match=message):
        imported(name, **settings | {"rows": size(name) + settings.get("rows", 0)})


@pytest.mark.parametrize("contents", [b"", b"version https://git-lfs.github.com/spec/v1"])
def test_a_damaged_sentencepiece_file_is_a_plain_error(contents):
    with pytest.raises(TransformerError, match="mine: its tokenizer can't be read"):
        import_tokenizer("t5", {"spiece.model": contents}, "mine")
