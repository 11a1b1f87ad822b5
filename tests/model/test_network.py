import numpy as np
import pytest

from tests.support import paper
from tests.support.models import (
    BART_LIKE,
    MODERN,
    PAPER,
    PRE_NORM,
    T5_LIKE,
    batch_of,
    logits_of,
    random_params,
    sentences,
)
from transformer.model.network import count_params, param_shapes
from transformer.training.spec import RunSpec


@pytest.mark.parametrize("config", [PAPER, PRE_NORM, MODERN])
def test_logits_equal_the_papers_equations(config):
    source, target = sentences(config, [9, 7])
    expected = paper.logits(
        random_params(config),
        source,
        [config.start_id, *target[:-1]],
        config.heads,
        config is PRE_NORM,
        config is MODERN,
    )
    np.testing.assert_allclose(logits_of(config, batch_of(config, [[source]], [[target]]))[0, :7], expected, atol=2e-5)


@pytest.mark.parametrize("config", [PAPER, T5_LIKE])
def test_no_position_sees_the_future_or_padding(config):
    source, target = sentences(config, [9, 10])
    batch = batch_of(config, [[source]], [[target]])
    before = logits_of(config, batch)
    batch.source.tokens[0, 9:] = 7
    batch.target.tokens[0, 5:] = (batch.target.tokens[0, 5:] + 1) % config.vocab_size
    after = logits_of(config, batch)
    np.testing.assert_array_equal(after[0, :5], before[0, :5])
    assert np.abs(after[0, 5] - before[0, 5]).max() > 1e-3


def test_a_learnt_table_of_positions_gives_nan_past_its_end_but_not_in_padding():
    fitting, over = sentences(BART_LIKE, [BART_LIKE.max_positions, BART_LIKE.max_positions + 1])
    logits = logits_of(BART_LIKE, batch_of(BART_LIKE, [[fitting], [over]], [[fitting], [fitting]], length=48))
    assert np.isfinite(logits[0]).all()
    assert np.isnan(logits[1]).all()


@pytest.mark.parametrize("config", [PAPER, T5_LIKE, BART_LIKE, MODERN])
def test_packed_equals_unpacked(config):
    sources, targets = sentences(config, [9, 3, 11]), sentences(config, [4, 12, 8], seed=1)
    packed = logits_of(config, batch_of(config, [sources], [targets]))[0]
    alone = [
        logits_of(config, batch_of(config, [[s]], [[t]]))[0, : len(t)] for s, t in zip(sources, targets, strict=True)
    ]
    np.testing.assert_allclose(packed, np.concatenate(alone), atol=2e-5)


@pytest.mark.parametrize(("preset", "millions"), [("base", 63), ("big", 214)])
def test_presets_have_the_papers_sizes(preset, millions):
    spec = RunSpec.resolve({"out": "unused", "preset": preset})
    model = spec.new_model(spec.vocab_size)
    assert round(count_params(param_shapes(model)) / 1e6) == millions
