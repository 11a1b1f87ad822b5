"""The engine on all the cards, against the plain model over whole rows on the CPU."""

import numpy as np
import pytest
from scipy.special import log_softmax

from tests.support.engines import decode
from tests.support.gpu import FAMILIES, all_cards, on_cpu, params_of
from tests.support.models import batch_of, logits_of, sentences
from transformer.engine.device_model import DeviceModel
from transformer.engine.engine import Engine
from transformer.search.state import SpecialTokens

pytestmark = pytest.mark.gpu
ERRORS = {"float32": 1e-4, "bfloat16": 0.05, "int8": 0.1}  # Of a token's log-probability.


@pytest.mark.parametrize(
    ("family", "precision", "options"),
    [
        ("paper", "float32", {}),
        ("paper", "bfloat16", {"batch_size": None}),
        ("paper", "bfloat16", {"beam": 4, "batch_size": None}),
        ("paper", "int8", {}),
        ("t5", "float32", {"beam": 3, "n_best": 3}),
        ("t5", "bfloat16", {}),
        ("bart", "bfloat16", {"beam": 6, "no_repeat_ngram": 2}),
        ("bart", "float32", {"sample": True, "top_k": 1}),
    ],
)
def test_each_output_has_the_plain_models_score(family, precision, options):
    config, error = FAMILIES[family], ERRORS[precision]
    model = DeviceModel(config, params_of(config), precision, all_cards())
    assert model.model_def.backend.precision == precision
    engine = Engine(model, SpecialTokens(config.start_id, config.end_id))
    sources = sentences(config, np.random.default_rng(0).integers(1, 39, 600 if "batch_size" in options else 30))
    found = decode(engine, sources, **options)
    assert decode(engine, sources, **options) == found

    pairs = [(source, each) for source, hypotheses in zip(sources, found, strict=True) for each in hypotheses]
    batch = batch_of(config, [[source] for source, _ in pairs], [[each.ids] for _, each in pairs], length=44)
    with on_cpu():
        log_probs = log_softmax(logits_of(config, batch, params_of(config)), axis=-1)
    for rows, (_, each) in zip(log_probs, pairs, strict=True):
        chosen = rows[np.arange(len(each.ids)), each.ids]
        assert each.log_prob == pytest.approx(chosen.sum(), abs=error * len(chosen))
        if "beam" not in options:
            assert (chosen >= rows[: len(chosen)].max(axis=1) - 2 * error).all()
