import json

import pytest

from tests.support.hardware import AVX2
from tests.support.marian import small_model
from tests.support.runs import SOURCES, write_lines
from transformer import Translation
from transformer.decoding.details import token_offsets, with_details
from transformer.decoding.results import Decoded, Passage
from transformer.engine.device_model import DeviceModel
from transformer.parallel.devices import local_devices

NEW_FIELDS = {"tokens", "omitted", "unknown_characters"}


def texts(text, spans):
    return [text[slice(*span)] for span in spans if span]


def details_for(device_model, tokenizer, line, output, model_input=None, prefix="", translates=True, max_tokens=None):
    """Return the details of an output that the test chooses, instead of one that the model generates."""
    (source,), (target,) = tokenizer.encode_source([prefix + (model_input or line)]), tokenizer.encode_target([output])
    passage = Passage(model_input or line, source[:-1][:max_tokens] + source[-1:], target, [0.0] * len(target))
    translation = Translation(output, flags=["unknown_tokens"] * (tokenizer.unknown_id in source))
    (found,) = with_details([Decoded(line, [passage], translation)], device_model, tokenizer, translates)
    return found


@pytest.fixture
def forced_details(model):
    return lambda *arguments, **keywords: details_for(model.device_model, model.tokenizer, *arguments, **keywords)


def test_tokens_add_up_to_the_same_translation(model):
    lines = [*SOURCES[:40], "", "42"]
    for plain, found in zip(model.translate_detailed(lines), model.stream(lines, details=True), strict=True):
        assert (found.text, found.score, plain.tokens) == (plain.text, plain.score, None)
        assert len(found.tokens) == plain.output_tokens
        assert sum(token.log_prob for token in found.tokens) == pytest.approx(plain.score, abs=1e-3)
        if found.tokens:
            assert "".join(texts(found.text, [token.output for token in found.tokens])) == plain.text
            assert (found.tokens[-1].piece, found.tokens[-1].source) == ("</s>", None)


def test_offsets_refer_to_the_original_line_after_normalization_and_splitting(model):
    sentences = SOURCES[:3]
    line = " \u200b" + "  ".join(sentence.replace(" ", "\xa0 ") for sentence in sentences)
    (whole,) = model.translate_detailed([line], details=True, split_sentences=True)
    apart = model.translate_detailed(sentences, details=True)
    expected = [
        texts(text, [token.source for token in each.tokens]) for text, each in zip(sentences, apart, strict=True)
    ]
    assert texts(line, [token.source for token in whole.tokens]) == [text for each in expected for text in each]
    assert whole.tokens[-2].source[0] > len(line) - 2 * len(sentences[-1])


@pytest.mark.parametrize("max_tokens", [None, 12])
def test_the_prefix_has_no_offsets_even_where_the_line_has_its_words(forced_details, max_tokens):
    line = "The teacher will buy two cats at school tomorrow, and sell three cars."
    found = forced_details(line, "老师明天会在学校买两只猫。", prefix="They will sell a car. ", max_tokens=max_tokens)
    linked = texts(line, [token.source for token in found.tokens])
    assert len(linked) == len(found.tokens) - 1
    assert set(linked) <= {*line.replace(",", "").rstrip(".").split(), ",", "."}


@pytest.mark.parametrize(
    ("line", "output", "flag"),
    [
        ("I will buy two cats.", "I will buy two cats.", "untranslated"),
        ("I buy 3 cats.", "我买四只猫。", "numbers_differ"),
    ],
)
def test_flags_are_raised_only_for_a_model_that_translates(forced_details, line, output, flag):
    assert flag in forced_details(line, output).flags
    found = forced_details(line, output, translates=False)
    assert (found.flags, found.omitted) == ([], [])
    assert found.tokens


def test_good_translations_get_no_flag(model):
    assert sum(bool(found.flags) for found in model.stream(SOURCES[:100], details=True)) <= 3


def test_unknown_characters_are_named_once_and_a_language_tag_is_never_linked():
    stored = small_model()
    device_model = DeviceModel(stored.config, stored.params, "float32", local_devices(2), AVX2)
    model_input = "I will buy ☃ and {two} ☃."
    found = details_for(
        device_model, stored.tokenizer, ">>cmn<< " + model_input, "我会买两只猫。", model_input, prefix=">>cmn<< "
    )
    assert found.unknown_characters == ["☃", "{", "}"]
    assert min(token.source[0] for token in found.tokens if token.source) >= len(">>cmn<< ")


def test_the_command_adds_fields_only_when_asked_and_gives_flags_with_text(cli, run_folder, tmp_path):
    source = write_lines(tmp_path / "in.txt", ["I will buy 457 cats."])
    command = ["decode", "--model", run_folder, "--input", source, "--precision", "float32", "--devices", 2]
    command.append("--no-protect")  # The vocabulary lacks these digits, so they would be carried over.
    plain, found = (json.loads(cli(*command, "--format", "jsonl", *more)[1]) for more in ([], ["--details"]))
    assert found.keys() - plain.keys() == NEW_FIELDS
    assert list(found["tokens"][0]) == ["piece", "log_prob", "output", "source"]
    assert plain["flags"] == []
    status, out, err = cli(*command, "--details")
    assert (status, out) == (0, plain["text"] + "\n")
    assert "numbers_differ on 1 (line 1)" in err


def test_a_mask_token_covers_a_placeholder_that_shares_a_letter_with_it():
    text = "I like {name}."
    assert texts(text, token_offsets(["I", " like", " Tom", "."], text)) == ["I", "like", "{name}", "."]
