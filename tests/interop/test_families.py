"""Tests of BART, NLLB, M2M100, mBART-50, mT5 and MADLAD-400 that don't need the other toolkits."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import transformer
from tests.support import fairseq, tokenizer_files
from tests.support.fairseq import POSITIONS
from tests.support.marian import edit_json
from tests.support.runs import SOURCES, write_lines
from transformer import TransformerError
from transformer.interop import huggingface_export
from transformer.loading import read_model

LONG = " ".join(SOURCES[:30])


@pytest.fixture(scope="module")
def bart_folder(tmp_path_factory):
    return fairseq.write_folder("bart", tmp_path_factory.mktemp("bart"))


@pytest.fixture(scope="module")
def bart(bart_folder):
    return transformer.load(bart_folder, precision="float32", devices=1)


def text_of_length(model, count):
    text = "q" * (count - 2)
    assert len(model.tokenizer.encode_source([text])[0]) == count
    return text


@pytest.mark.parametrize("family", fairseq.FAMILIES)
def test_an_export_reads_back_the_same(family, tmp_path):
    model = read_model(fairseq.write_folder(family, tmp_path / "in", max_position_embeddings=1024))
    assert model.family == {"madlad": "t5"}.get(family, family)
    (tmp_path / "out").mkdir()
    huggingface_export.write(model, tmp_path / "out")
    again = read_model(tmp_path / "out")
    assert (again.family, again.config, again.generation_config) == (
        model.family,
        model.config,
        model.generation_config,
    )
    jax.tree.map(np.testing.assert_array_equal, again.params, model.params)


def test_a_bart_that_translates_still_does_after_an_export(bart_folder, tmp_path):
    model = read_model(bart_folder)
    huggingface_export.write(
        replace(model, generation_config=replace(model.generation_config, summarises=False)), tmp_path
    )
    assert not read_model(tmp_path).generation_config.summarises


def test_a_tied_table_may_be_stored_as_the_output_layer(tmp_path):
    tensors = load_file(fairseq.write_folder("nllb", tmp_path) / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.shared.weight")
    save_file(tensors, tmp_path / "model.safetensors")
    model = read_model(tmp_path)
    assert model.config.tie_output
    np.testing.assert_array_equal(model.params["embedding"]["table"], tensors["lm_head.weight"])


@pytest.mark.parametrize("missing_file", ["tokenizer.json", "merges.txt"])
def test_a_bart_may_have_no_row_for_its_mask(missing_file, tmp_path):
    """The published bart-large-cnn has none."""
    mask = tokenizer_files.size("bart") - 1
    (fairseq.write_folder("bart", tmp_path, vocab_size=mask) / missing_file).unlink()
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder={mask: {"content": "<mask>", "special": True}})
    tokenizer = read_model(tmp_path).tokenizer
    (ids,) = tokenizer.encode_source(["a <mask>"])
    assert (tokenizer.size, tokenizer.decode(ids)) == (mask, "a <mask>")


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("mbart", {"decoder_start_token_id": 7}, "decoder_start_token_id = 7"),
        ("m2m100", {"tokenizer_class": "SMALL100Tokenizer"}, "tokenizer_class, 'SMALL100Tokenizer'"),
        ("bart", {"forced_bos_token_id": 9999}, "forced_bos_token_id, 9999"),
        ("bart", {"decoder_ffn_dim": 8}, "decoder_ffn_dim = 8"),
    ],
)
def test_a_setting_that_a_family_does_not_support_is_refused(family, changes, cause, tmp_path):
    with pytest.raises(TransformerError, match=cause):
        read_model(fairseq.write_folder(family, tmp_path, **changes))


@pytest.mark.slow
def test_the_last_position_can_be_used_beside_other_sentences(bart):
    """A slot that has reached the last position stays idle while the others continue."""
    lines, options = [text_of_length(bart, POSITIONS), *SOURCES[:5]], {"min_length": POSITIONS, "batch_size": 4}
    for found in bart.translate_detailed(lines, beam=1, **options):
        assert (found.output_tokens, "too_long" in found.flags) == (POSITIONS - 1, False)
        assert np.isfinite(found.score)
    batch = bart.batch(lines[:1], lines[:1])
    assert batch.source.tokens.shape[1] > POSITIONS
    assert np.isfinite(bart.score(lines[:1], lines[:1])).all()


@pytest.mark.parametrize("setting", ["max_length", "min_length", "max_source_length"])
def test_a_length_past_the_positions_is_refused(bart, setting):
    with pytest.raises(TransformerError, match=f"--{setting.replace('_', '-')} can't be 101.* only 100 tokens"):
        bart.translate(["a"], **{setting: POSITIONS + 1})


def test_text_past_the_positions_is_refused(bart, bart_folder, tmp_path, cli):
    over = [text_of_length(bart, POSITIONS + 1)]
    for use in (bart.encode, lambda lines: bart.score(["a"], lines), lambda lines: bart.batch(lines, ["a"])):
        with pytest.raises(TransformerError, match="has 101 tokens, and the limit is 100"):
            use(over)
    with pytest.raises(TransformerError, match="--forced-start has 99 tokens"):
        bart.translate(["a"], forced_start=over[0])
    with pytest.raises(TransformerError, match="too many tokens"):
        transformer.trace(bart, over[0])
    pairs = write_lines(tmp_path / "pairs.tsv", [f"a\t{over[0]}"])
    _, out, _ = cli("score", "--model", bart_folder, "--input", pairs, "--format", "jsonl", "--precision", "float32")
    assert (json.loads(out)["score"], json.loads(out)["flags"]) == (None, ["too_long"])


@pytest.mark.parametrize("setting", ["max_length", "max_source_length"])
def test_training_refuses_a_length_past_the_positions(bart_folder, tmp_path, setting):
    with pytest.raises(TransformerError, match=f"--{setting.replace('_', '-')} can't be 101"):
        transformer.train({"out": tmp_path, "init_from": bart_folder, setting: 101}, pairs=[("a", "b")])


def test_a_summarizers_long_line_is_one_text_and_its_cut_is_reported(bart, capfd):
    request = bart.pipeline({})
    (whole,), (line,) = request.source_ids([LONG]), request.prepare([LONG])
    assert [sentence.ids for sentence in line.sentences] == [[*whole[: POSITIONS - 1], bart.config.end_id]]
    found = bart.translate_detailed([SOURCES[0], LONG, LONG, *SOURCES[:3]], beam=1, batch_size=4)
    assert ["too_long" in each.flags for each in found[:3]] == [False, True, True]
    stderr = capfd.readouterr().err
    assert stderr.count("Warning") == 1
    assert f"line 2 has {len(whole)} tokens, and only the first 100" in stderr
    (line,) = bart.pipeline({"split_sentences": True}).prepare([LONG])
    assert len(line.sentences) == 30


@pytest.mark.parametrize(
    ("prefix", "start", "flag"),
    [
        ("summarize: ", "", "too_long"),
        ("", "summarize: ", "too_long"),
        ("translate English to German: ", "Summarize it. ", "split"),
        ("Translate this summary: ", "", "split"),
    ],
)
def test_t5_is_a_summarizer_when_its_input_asks_for_a_summary(prefix, start, flag, tmp_path):
    model = transformer.load(fairseq.write_folder("mt5", tmp_path), precision="float32", devices=1)
    (line,) = model.pipeline({"prefix": prefix, "max_source_length": 80}).prepare([start + LONG])
    assert (line.flags, len(line.sentences) == 1) == ((flag,), flag == "too_long")


def test_a_summarizer_copies_nothing_and_reads_its_text_as_it_is(bart):
    texts = ["12 345", "It’s  “so”…"]
    lines = bart.pipeline({}).prepare(texts)
    assert [line.parts[0].ids for line in lines] == bart.tokenizer.encode_source(texts)


def test_every_sentence_begins_with_the_models_first_token(bart):
    request = bart.pipeline({"forced_start": "The", "split_sentences": True})
    first, second = request.prepare([" ".join(SOURCES[:2])])[0].sentences
    assert (first.forced, second.forced) == (tuple(bart.tokenizer.encode_target(["The"])[0][:-1]), (0,))
    with pytest.raises(TransformerError, match="--max-length 1 leaves no room"):
        bart.translate(["a"], max_length=1)


def test_a_forced_start_follows_the_first_token_that_nothing_forces(tmp_path):
    model = transformer.load(fairseq.write_folder("bart", tmp_path, forced_bos_token_id=None), precision="float32")
    (sentence,) = model.pipeline({"forced_start": "The"}).prepare(["a"])[0].sentences
    assert sentence.forced == tuple(model.tokenizer.encode_target(["The"])[0][:-1])


@pytest.mark.slow
def test_a_summarizer_that_is_fine_tuned_to_translate_drops_its_generation_settings(tmp_path, capfd):
    folder = fairseq.write_folder("bart", tmp_path / "bart", min_length=56, max_length=60, length_penalty=2.0)
    pairs = [(LONG, "Too long."), *((line, line.upper()) for line in SOURCES[:20])]
    settings = {"out": tmp_path / "run", "init_from": folder, "steps": 2, "devices": 1, "task": "translate"}
    transformer.train(settings, pairs=pairs)
    stderr = capfd.readouterr().err
    assert "longer than 100 tokens" in stderr
    assert "won't use the initial model's settings for the length of a summary" in stderr
    before, tuned = read_model(folder), transformer.load(tmp_path / "run", precision="float32", devices=1)
    moved = jax.tree.map(lambda old, new: np.abs(np.asarray(old) - new).max(), before.params, tuned.params)
    assert 0 < min(moved["decoder_positions"]["table"], moved["encoder"]["embedding_norm"]["scale"]) < 1e-3
    request = tuned.pipeline({})
    assert (request.options.min_length, request.options.no_repeat_ngram, request.options.alpha) == (1, 0, 1)
    long, number = request.prepare([LONG, "42"])
    assert (long.flags, number.parts) == (("split",), ["42"])


@pytest.mark.slow
def test_a_trace_shows_the_learned_positions_and_the_norm_that_follows(bart, bart_folder):
    trace, tensors = transformer.trace(bart, "Where?"), load_file(bart_folder / "model.safetensors")
    assert (trace.source_pieces[0], trace.output_pieces[0]) == ("<s>", "<s>")
    for stack, arrays in (("encoder", trace.embedding), ("decoder", trace.decoder_embedding)):
        table = tensors[f"{stack}.embed_positions.weight"]
        np.testing.assert_array_equal(arrays["position_encoding"], table[2 : 2 + len(arrays["sum"])])
        np.testing.assert_array_equal(arrays["norm_scale"], tensors[f"{stack}.layernorm_embedding.weight"])
        np.testing.assert_array_equal(arrays["norm_before"], arrays["sum"])
        np.testing.assert_array_equal(arrays["norm_after"], getattr(trace, stack)[0]["self_attention"]["input"])
