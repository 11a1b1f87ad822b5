"""The Python API of a loaded model, on a small T5 that is imported as a downloaded one would be."""

import re

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.special import log_softmax

import transformer
from tests.support import t5
from tests.support.runs import ROOT
from transformer import TransformerError
from transformer.interop import huggingface_export
from transformer.loading import read_model

SOURCES, TARGETS = ["A cat.", "Where is the old station?"], ["Eine Katze.", "Wo?"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return t5.write_folder(tmp_path_factory.mktemp("t5"))


@pytest.fixture(scope="module")
def model(folder):
    return transformer.load(folder, precision="float32", devices=2)


def in_numpy(model, source, target):
    (source_ids,), (target_ids,) = model.tokenizer.encode_source([source]), model.tokenizer.encode_target([target])
    return *t5.encoded_and_logits(source_ids, [0, *target_ids[:-1]]), target_ids


def test_logits_states_and_scores_equal_t5s_equations(model):
    batch = model.batch(SOURCES, TARGETS, prefix="Say: ")
    logits = jax.jit(model.module.apply)({"params": model.params}, batch.source, batch.target)
    states, scores = model.encode(SOURCES, prefix="Say: "), model.score(SOURCES, TARGETS, prefix="Say: ")
    for row, (source, target) in enumerate(zip(SOURCES, TARGETS, strict=True)):
        encoded, expected, labels = in_numpy(model, "Say: " + source, target)
        assert batch.labels[row][batch.mask[row]].tolist() == labels
        np.testing.assert_allclose(logits[row][: len(labels)], expected, atol=1e-4)
        np.testing.assert_allclose(states[row], encoded, atol=1e-4)
        assert scores[row] == pytest.approx(log_softmax(expected, -1)[range(len(labels)), labels].sum(), abs=1e-3)
    assert model.encode([]) == model.score([], []) == []


def test_it_is_exported_under_the_names_that_it_came_with(folder, tmp_path):
    huggingface_export.write(read_model(folder), tmp_path)
    written = load_file(tmp_path / "model.safetensors")
    for name, tensor in t5.random_tensors().items():
        np.testing.assert_array_equal(written[name], tensor)


@pytest.mark.slow
def test_the_documented_loop_teaches_a_model_that_saves_loads_and_traces(folder, tmp_path, monkeypatch):
    """The page's own code, with the small T5 for t5-small, and the longer training that random weights need."""
    (code,) = [
        block
        for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text("utf-8"), re.S)
        if "optax.apply_updates" in block
    ]
    for written, small in (
        ('"google-t5/t5-small"', "folder, devices=2"),
        ("1e-3", "2e-2"),
        ("range(20)", "range(150)"),
    ):
        assert written in code
        code = code.replace(written, small)
    monkeypatch.chdir(tmp_path)
    exec(code, names := {"folder": folder})
    sources, targets = names["sources"], names["targets"]
    saved = transformer.load("runs/tuned", devices=2)
    assert saved.translate(sources, beam=1) == targets != names["model"].translate(sources, beam=1)
    jax.tree.map(np.testing.assert_array_equal, saved.params, names["params"])
    assert read_model("runs/tuned").family == "t5"
    assert transformer.trace(saved, sources[0]).output == targets[0]
    with pytest.raises(TransformerError, match="isn't empty"):
        saved.save("runs/tuned")


def test_with_params_copies_its_argument(model):
    params = jax.tree.map(np.array, model.params)
    copy, before = model.with_params(params), model.score(SOURCES, TARGETS)
    params["embedding"]["table"][:] = 0
    assert copy.score(SOURCES, TARGETS) == before != model.with_params(params).score(SOURCES, TARGETS)


def test_what_a_caller_does_to_the_params_does_not_reach_the_next(model):
    table = np.array(model.params["embedding"]["table"])
    model.params["embedding"].pop("table").delete()
    np.testing.assert_array_equal(model.params["embedding"]["table"], table)


def with_table(model, table):
    return model.with_params(model.params | {"embedding": model.params["embedding"] | {"table": table}})


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda model: model.score(["a", "b"], ["c"]), "2 sources, but 1 targets"),
        (lambda model: model.score("a", "b"), "list"),
        (lambda model: model.batch(["a"], [None]), "Target 1 is NoneType"),
        (lambda model: model.batch([], []), "at least one"),
        (lambda model: model.encode(["a", "b" * 3000]), "Line 2 has 3,002 tokens"),
        (lambda model: model.with_params({"params": model.params}), 'no "params"'),
        (lambda model: model.with_params(model.params | {"decoder": {}}), "lack decoder/"),
        (lambda model: with_table(model, np.zeros((3, 3))), r"embedding/table has the shape \(3, 3\)"),
        (lambda model: with_table(model, np.nan * np.array(model.params["embedding"]["table"])), "finite"),
        (lambda model: transformer.trace(model, "a", checkpoint=3), "checkpoint"),
    ],
)
def test_mistakes_are_refused(model, mistake, cause):
    with pytest.raises(TransformerError, match=cause):
        mistake(model)


def test_auto_scores_and_encodes_in_float32_though_it_decodes_in_int8(model, folder, processor, monkeypatch):
    processor("avx512_vnni")
    monkeypatch.setattr("transformer.kernels.backend_selection.MIN_INT8_WIDTH", 0)
    auto = transformer.load(folder, devices=2)
    for each in (auto, auto.with_params(auto.params)):
        assert each.precision == "int8"
        assert each.score(SOURCES, TARGETS) == model.score(SOURCES, TARGETS)
        np.testing.assert_array_equal(each.encode(SOURCES)[0], model.encode(SOURCES)[0])
