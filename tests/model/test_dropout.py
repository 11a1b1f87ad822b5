import flax.linen as nn
import numpy as np

from transformer.model.dropout import Dropout

SEEDS = np.arange(64, dtype=np.uint32)  # Neighbouring seeds are the hardest case for a hash.


def dropped(name="site", seeds=SEEDS):
    class Site(nn.Module):
        @nn.compact
        def __call__(self, x):
            return Dropout(0.3, name=name)(x, seeds)

    return np.asarray(Site().apply({}, np.ones((len(seeds), 64, 128), np.float32)))


def test_drops_at_the_rate_and_keeps_the_mean():
    x = dropped()
    np.testing.assert_allclose(np.unique(x), [0, 1 / 0.7], rtol=1e-6)
    assert abs((x == 0).mean() - 0.3) < 0.003
    for axes in ((1, 2), (0, 2), (0, 1)):
        assert np.abs((x == 0).mean(axis=axes) - 0.3).max() < 0.03


def test_rows_positions_features_and_sites_are_uncorrelated():
    x = dropped()
    others = [np.roll(x, shift, axis) for axis in range(3) for shift in (1, 2, 16)] + [dropped("other")]
    for other in others:
        assert abs(np.corrcoef(x.ravel(), other.ravel())[0, 1]) < 0.006


def test_a_rows_mask_depends_only_on_its_seed():
    np.testing.assert_array_equal(dropped(seeds=SEEDS[5:7]), dropped()[5:7])
