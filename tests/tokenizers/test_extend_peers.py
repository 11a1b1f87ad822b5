"""transformers must read an extended tokenizer's files as we do."""

import json

import pytest

from tests.support import tokenizer_files
from tests.support.extending import KINDS, SOURCES, TARGETS, extended, original
from transformer.interop.importer import import_model
from transformer.tokenizers import extend
from transformer.tokenizers.huggingface import COLLECTED_TOKENS_FILE

pytestmark = pytest.mark.peers
MODEL_TYPES = {"spiece": "t5", "nllb": "m2m_100", "m2m100": "m2m_100"}
LANGUAGES = {"nllb": ("eng_Latn", "rus_Cyrl"), "m2m100": ("en", "ru"), "mbart": ("en_XX", "ru_RU")}


def in_transformers(tokenizer, kind, folder, **settings):
    from transformers import AutoTokenizer

    for name, contents in tokenizer.files.items():
        (folder / name).write_bytes(contents)
    (folder / "config.json").write_text(json.dumps({"model_type": MODEL_TYPES.get(kind, kind)}))
    return AutoTokenizer.from_pretrained(folder, **settings)


def assert_alike(ours, theirs, sources, targets):
    found = theirs(sources, text_target=targets)
    assert (found["input_ids"], found["labels"]) == (ours.encode_source(sources), ours.encode_target(targets))
    decoded = theirs.batch_decode(found["labels"], skip_special_tokens=True)
    assert decoded == list(map(ours.decode, found["labels"]))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gives_our_ids_and_text_and_imports_again(kind, tmp_path):
    sources, targets = [*SOURCES, tokenizer_files.SENTENCES[0]], TARGETS
    new = extended(extended(original(kind), SOURCES[:1], TARGETS[:1]), sources, targets)
    languages = LANGUAGES.get(kind, ())
    theirs = in_transformers(new, kind, tmp_path, **dict(zip(("src_lang", "tgt_lang"), languages, strict=False)))
    again = original(kind, {name: contents for name, contents in new.files.items() if name != COLLECTED_TOKENS_FILE})
    for ours in (new, again):
        assert_alike(ours.for_languages(*languages) if languages else ours, theirs, sources, targets)


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_a_published_t5_writes_chinese_marks(name, tmp_path):
    from transformers import T5Tokenizer

    sources = ["The house, is it small?  ", " a <extra_id_0> b <extra_id_1>", "Hello，world"]
    targets = ["你好，汤姆。你好吗？", "Tom，现在是10:30！", "Съешь ещё этих булок, да?"]
    old = import_model(name).tokenizer
    assert extend.can_decode_full_width(old)
    ours = extend.with_full_width_decoder(extended(old, sources, targets), "，？！：")
    assert ours.encode_source(sources) == old.encode_source(sources)
    assert list(map(ours.decode, ours.encode_target(targets))) == targets
    assert_alike(ours, in_transformers(ours, "t5", tmp_path), sources, targets)
    assert T5Tokenizer.from_pretrained(tmp_path)(targets)["input_ids"] == ours.encode_target(targets)


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
@pytest.mark.parametrize("marks", ["", "，"])
def test_a_published_t5_writes_line_breaks(name, marks, tmp_path):
    targets = ["Tips:\n1. Sleep.\n\n2. Eat well.\n", *["你好，汤姆\n好"] * len(marks)]
    sources = ["List two tips. \r\n  Be brief. <extra_id_0>\n"] * len(targets)
    ours = extended(import_model(name).tokenizer, sources, targets)
    ours = extend.with_full_width_decoder(ours, marks) if marks else ours
    assert list(map(ours.decode, ours.encode_target(targets))) == targets
    assert_alike(ours, in_transformers(ours, "t5", tmp_path), sources, targets)
    again = original("t5", {name: contents for name, contents in ours.files.items() if name != COLLECTED_TOKENS_FILE})
    assert again.encode_target(targets) == ours.encode_target(targets)
