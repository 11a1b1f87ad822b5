import json
import re

import numpy as np
import pytest

import transformer
from tests.support.runs import ROOT, SOURCES
from tests.tracing.traces import long_trace, random_model, tokenizer
from transformer import TransformerError
from transformer.tracing.render import format_summary, render_page


def check_against_decoding(name, text, prefix=None):
    trace = transformer.trace(name, text, prefix=prefix)
    (decoded,) = transformer.load(name, precision="float32", devices=2).translate_detailed(
        [text], beam=1, prefix=prefix
    )
    assert (trace.output, len(trace.source_ids), len(trace.output_ids)) == (
        decoded.text,
        decoded.input_tokens,
        decoded.output_tokens,
    )
    assert trace.partial_outputs[-1] == trace.output and len(trace.partial_outputs) == len(trace.output_ids)
    assert trace.probabilities.argmax(axis=1).tolist() == trace.output_ids
    assert np.log(trace.probabilities.max(axis=1)).sum() == pytest.approx(decoded.score, abs=1e-3)
    for layer in trace.encoder + trace.decoder:
        for name, arrays in layer.items():
            np.testing.assert_allclose(arrays["input"] + arrays["update"], arrays["sum"], rtol=1e-5, atol=1e-3)
            if name != "feed_forward":
                np.testing.assert_allclose(arrays["weights"].sum(axis=-1), 1, atol=1e-5)
    assert not any(np.triu(layer["self_attention"]["weights"], 1).any() for layer in trace.decoder)
    return trace


def test_a_trace_equals_greedy_decoding(run_folder):
    trace = check_against_decoding(run_folder, SOURCES[0])
    np.testing.assert_allclose(
        trace.embedding["embedding"] + trace.embedding["position_encoding"], trace.embedding["sum"], atol=1e-6
    )
    np.testing.assert_array_equal(trace.embedding["sum"], trace.encoder[0]["self_attention"]["input"])
    assert f"Answer: {trace.output}" in format_summary(trace)
    assert "<unk>" not in format_summary(trace)


@pytest.mark.peers
def test_t5s_trace_equals_greedy_decoding():
    trace = check_against_decoding("google-t5/t5-small", "The house is small.", "translate English to German: ")
    assert trace.output == "Das Haus ist klein."


@pytest.mark.slow
def test_the_example_answers_its_question(tmp_path):
    example = ROOT / "docs/example"
    transformer.train({"config": example / "qa.toml", "train": example / "qa.tsv", "out": tmp_path, "devices": 2})
    trace = check_against_decoding(tmp_path, "什么是机器学习？")
    assert trace.output == "机器学习是一种让计算机自动学习数据规律的技术"
    assert len(trace.source_ids) - 1 >= 4
    assert len(trace.output_ids) - 1 >= 8


def test_users_text_stays_text_and_bytes_show_as_characters(run_folder):
    trace = transformer.trace(run_folder, "</script>$data龘\x1b")
    assert trace.source_pieces[-4:-1] == ["龘 1/3", "龘 2/3", "龘 3/3"]
    assert "\x1b" not in format_summary(trace)
    html = render_page(trace)
    assert html.count("</script>") == 2
    assert '<dd id="input">&lt;/script&gt;$data龘' in html
    data = re.search(r'type="application/json">(.*?)</script>', html)[1]
    assert "<" not in data
    assert json.loads(data)["source"] == trace.source_pieces
    assert not re.search(r'(src|href)="(?!data:)', html)


@pytest.mark.parametrize(("text", "cause"), [("word " * 100, "at most 32"), (" ", "no text")])
def test_what_cannot_be_traced_is_refused(run_folder, text, cause):
    with pytest.raises(TransformerError, match=cause):
        transformer.trace(run_folder, text)


def test_several_sentences_are_traced_together():
    text = "It is new. It is old."
    assert transformer.trace(random_model("pre-norm"), text).source_ids == tokenizer().encode_source([text])[0]


def test_placeholders_reach_the_model_unmasked_and_their_loss_is_explained():
    text = "It is {name} at a@b.org"
    trace = transformer.trace(random_model("pre-norm"), text)
    assert trace.source_ids == tokenizer().encode_source([text])[0]
    assert "<dt>lost_span</dt><dd>A placeholder" in render_page(trace)


def test_the_summary_reports_unknown_tokens():
    trace = long_trace("post-norm")
    written = trace.output_pieces.count("<unk>")
    assert trace.output.count("\ufffd") == written > 0
    assert "The input has 1 <unk>" in format_summary(trace)
    assert re.search(f"wrote {written} <unk>.* in its place", format_summary(trace))
