import numpy as np
import pytest

from transformer.tracing.render import format_values, per_mille


def test_the_largest_remainders_are_rounded_up():
    assert per_mille(np.array([0.3334, 0.3331, 0.3335, 0])).tolist() == [333, 333, 334, 0]


@pytest.mark.parametrize("concentration", [0.02, 1, 1e6])
def test_probabilities_add_up_and_stay_close(concentration):
    probabilities = np.random.default_rng(0).dirichlet(np.full(64, concentration), (3, 50)).astype(np.float32)
    rounded = per_mille(probabilities)
    assert (rounded.sum(axis=-1) == 1000).all()
    assert np.abs(rounded - 1000 * probabilities).max() < 1


@pytest.mark.parametrize(
    ("values", "expected"),
    [([0.123456, -1e-9], "0.12346 0.00000"), ([-12.34567, 1], "-12.346 1.000"), ([1234567.8], "1234568")],
)
def test_a_row_keeps_five_digits_of_its_largest_number(values, expected):
    assert format_values(np.array(values)) == expected.split()
