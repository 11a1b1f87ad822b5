"""A training step's loss and gradients on the card, against the plain model's on the CPU."""

import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

from tests.support.gpu import FAMILIES, on_cpu, params_of
from tests.support.models import batch_of, sentences
from transformer.data.batching import RowShape
from transformer.kernels.backend_selection import training_backend
from transformer.kernels.hardware import hardware_of
from transformer.model.network import Transformer
from transformer.parallel.devices import local_devices
from transformer.training.loss import summed_loss

pytestmark = pytest.mark.gpu
SMOOTHING = 0.1


@pytest.mark.parametrize(("precision", "error"), [("float32", 1e-4), ("bfloat16", 0.05)])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_is_the_plain_models(family, precision, error):
    check_gradient(FAMILIES[family], precision, error, [[5, 9, 20], [44], []], [[7, 3, 30], [1], []], length=44)


@pytest.mark.parametrize("family", ["paper", "t5"])
def test_cudnn_is_right_on_packed_rows_with_wholly_masked_tiles(family):
    """cuDNN's tiles have up to 128 queries and keys. The first ones that a row's later sentences meet are masked."""
    sources, targets = [[140, 130, 100], [20] * 19, [9]], [[129, 150, 105], [17] * 19, [300]]
    check_gradient(FAMILIES[family], "bfloat16", 0.05, sources, targets, length=384)


def check_gradient(config, precision, error, source_lengths, target_lengths, length):
    devices, seeds = local_devices(1), np.arange(3, dtype=np.uint32)
    sources = [sentences(config, lengths) for lengths in source_lengths]
    targets = [sentences(config, lengths, 1) for lengths in target_lengths]
    batch = batch_of(config, sources, targets, length)
    backend = training_backend(precision, hardware_of(devices[0]), config, devices, RowShape(length, length), 3)
    assert backend.precision == precision
    assert ("cuDNN" in backend.description) == (precision == "bfloat16" and devices[0].platform == "gpu")

    def ours(params):
        model = Transformer(config, backend.operations).bind({"params": params})
        return summed_loss(model, backend, batch, seeds, SMOOTHING).loss

    def plain(params):
        logits = Transformer(config).apply({"params": params}, batch.source, batch.target, seeds)
        wanted = optax.smooth_labels(jax.nn.one_hot(batch.labels, config.vocab_size), SMOOTHING)
        return optax.softmax_cross_entropy(logits, wanted).sum(where=batch.mask)

    loss, gradients = jax.device_get(jax.jit(jax.value_and_grad(ours))(params_of(config)))
    with on_cpu():
        exact_loss, exact = jax.jit(jax.value_and_grad(plain))(params_of(config))
        found, exact = (np.asarray(ravel_pytree(each)[0]) for each in (gradients, exact))
    assert loss == pytest.approx(float(exact_loss), rel=error / 10)
    assert np.linalg.norm(found - exact) < error * np.linalg.norm(exact)
