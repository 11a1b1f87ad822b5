import jax
import numpy as np
import pytest
from flax.errors import ScopeParamShapeError

from tests.support.engines import device_model, uncached_log_probs
from tests.support.hardware import AVX2, GPU, VNNI
from tests.support.models import SHALLOW, random_params, sentences
from transformer import TransformerError
from transformer.data.store import TokenStore
from transformer.decoding import forward
from transformer.decoding.scoring import score_pairs
from transformer.engine.device_model import DeviceModel
from transformer.parallel.devices import local_devices

SOURCES, TARGETS = sentences(SHALLOW, [9, 30, 2, 17, 40]), sentences(SHALLOW, [12, 25, 1, 40, 8], seed=1)


@pytest.mark.parametrize(
    ("hardware", "precision", "per_token"), [(AVX2, "float32", 1e-5), (VNNI, "int8", 0.05), (GPU, "bfloat16", 0.02)]
)
def test_scores_equal_the_plain_models_and_the_stored_params_are_unchanged(hardware, precision, per_token):
    model = device_model(SHALLOW, precision=precision, hardware=hardware)
    for source, target, score in zip(
        SOURCES, TARGETS, score_pairs(model, TokenStore.of(SOURCES, TARGETS)), strict=True
    ):
        assert score == pytest.approx(uncached_log_probs(SHALLOW, source, target)[1], abs=per_token * len(target))
    jax.tree.map(np.testing.assert_array_equal, model.params(), random_params(SHALLOW))


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_flax_checks_the_shapes_of_converted_weights(precision):
    params = jax.tree.map(np.copy, random_params(SHALLOW))
    for name in ("query", "key", "value"):
        params["encoder"]["layer_0"]["self_attention"][name]["kernel"] = np.ones((8, 16), np.float32)
    with pytest.raises(ScopeParamShapeError, match="self_attention/key"):
        score_pairs(DeviceModel(SHALLOW, params, precision, local_devices(2), AVX2), TokenStore.of(SOURCES, TARGETS))


def test_running_out_of_memory_scores_fewer_rows_at_once_and_is_remembered(monkeypatch, capfd):
    model = DeviceModel(SHALLOW, random_params(SHALLOW), "float32", local_devices(2), AVX2)
    pairs = TokenStore.of(SOURCES * 24, TARGETS * 24)
    program = forward.forward_program(forward.label_log_probs, model.model_def, model.devices)
    expected, calls, fitting = score_pairs(model, pairs), [], 2

    def limited(weights, batch):
        calls.append(batch.labels.shape[1])
        # The first two calls fit, so that some pairs already have their scores and others are under way.
        if len(calls) > 2 and calls[-1] > fitting:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return program(weights, batch)

    monkeypatch.setattr(forward, "forward_program", lambda *_: limited)
    for _ in range(2):
        np.testing.assert_allclose(score_pairs(model, pairs), expected, rtol=1e-5)
    assert [rows for rows in calls if rows > fitting] == [8, 8, 8, 4]
    assert capfd.readouterr().err.count("Out of device memory") == 2
    fitting = 0
    with pytest.raises(TransformerError, match="40 tokens doesn't fit"):
        score_pairs(model, pairs)
