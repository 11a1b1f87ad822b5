from dataclasses import replace

import pytest

from transformer import ModelConfig, TransformerError


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"positions": "typo"}, "positions can't be 'typo'. It takes one of .*relative"),
        ({"norm": "RMS"}, "norm can't be 'RMS'"),
        ({"norm_position": None}, "norm_position can't be None"),
        ({"activation": "tanh"}, "activation can't be 'tanh'"),
        ({"gated": "no"}, "gated can't be 'no'"),
        ({"heads": 0}, "heads can't be 0"),
        ({"width": 512.0}, "width can't be 512.0"),
        ({"width": 511}, "need an even width"),
        ({"dropout": 1}, "dropout can't be 1"),
        ({"norm_epsilon": float("nan")}, "norm_epsilon can't be nan"),
        ({"vocab_size": 2}, "end_id can't be 2. It must be below vocab_size"),
        ({"pad_id": -1}, "pad_id can't be -1"),
        ({"positions": "learnt"}, "max_positions can't be 0"),
        ({"positions": "relative", "relative_buckets": 2}, "relative_buckets can't be 2"),
        ({"positions": "relative", "relative_max_distance": 16}, "relative_max_distance can't be 16"),
    ],
)
def test_an_impossible_value_is_refused_by_name(settings, message):
    with pytest.raises(TransformerError, match=message):
        ModelConfig(**settings)
    with pytest.raises(TransformerError, match=message):
        replace(ModelConfig(), **settings)
