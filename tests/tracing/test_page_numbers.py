"""Does what a learner would: works out each row of the page from the rows above it, by the formula beside it."""

import re
import unicodedata

import numpy as np
import pytest
from scipy.special import expit

from tests.support.models import random_params
from tests.tracing.traces import CONFIGS, long_trace

pytestmark = pytest.mark.browser

TOKEN = 7
READ_ROWS = """rows => rows.map(row => [
    row.querySelector(".formula").innerText, [...row.querySelectorAll(".numbers span")].map(cell => +cell.innerText)
])"""
FUNCTIONS = {
    "sqrt": np.sqrt,
    "mean": np.mean,
    "ReLU": lambda h: np.maximum(0, h),
    "Swish": lambda h: h * expit(h),
    "GELU": lambda h: h * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))) / 2,
}
NORMS = {"layer": "μ# σ# n# γ# β#", "rms": "r# n# γ#"}


def evaluate(formula, known):
    python = re.sub(r"√(mean\(.*\)|\d+)", r"√(\1)", formula)
    python = re.sub(r"(\S+) (W.)", r"\1 @ \2", python)
    for sign, operator in {"√": "sqrt", "²": "**2", "−": "-", "⊙": "*", "·": "*"}.items():
        python = python.replace(sign, operator)
    names = {unicodedata.normalize("NFKC", symbol): value for symbol, value in known.items()}
    return eval(unicodedata.normalize("NFKC", python), FUNCTIONS | names)


def check_rows(tab, selector, inputs):
    """Returns the rows' symbols in order, and their whole vectors.

    `inputs` has the whole vectors that no formula on the page yields. Every other row is worked out twice: in full
    from those, and, unless that takes numbers that the page leaves out, from only the digits shown.
    """
    whole, shown, order = dict(inputs), {}, []
    epsilon = {"ε": float(re.search(r"ε = ([\d.]+)\.", tab.inner_text("#encoder-stages"))[1])}
    for text, numbers in tab.locator(f"{selector} .row").evaluate_all(READ_ROWS):
        symbol, _, formula = text.partition(" = ")
        if not formula and symbol in shown:
            assert numbers == shown[symbol].tolist()
            continue
        if symbol not in inputs:
            whole[symbol] = np.atleast_1d(evaluate(formula, whole | epsilon))
            if not re.search("mean|W", formula):
                np.testing.assert_allclose(numbers, evaluate(formula, shown | epsilon), 3e-4, 3e-4, err_msg=text)
        np.testing.assert_allclose(numbers, whole[symbol][:8], 3e-4, 3e-4, err_msg=text)
        shown[symbol] = np.array(numbers)
        order.append(symbol)
    return " ".join(order), whole


def norm_params(norm, subscript):
    return {letter + subscript: norm[name] for letter, name in (("γ", "scale"), ("β", "shift")) if name in norm}


def layer_inputs(params, arrays, x):
    inputs = {"x₁": x}
    for subscript, name in zip("₁₂₃", arrays, strict=False):
        inputs |= norm_params(params[f"{name}_residual"]["norm"], subscript) | {
            "a" + subscript: arrays[name]["update"][TOKEN]
        }
    for subscript, name in zip("₁₂₃", ("widen", "narrow", "gate"), strict=True):
        if linear := params["feed_forward"].get(name):
            inputs |= {"W" + subscript: linear["kernel"].T, "b" + subscript: linear.get("bias")}
    return inputs


def running_order(config, sublayers):
    order, norm = ["x₁"], NORMS[config.norm]
    for index, name in enumerate(sublayers):
        update = "a#" if name != "feed_forward" else "h u g v f" if config.gated else "h u f"
        steps = f"{norm} z# {update}" if config.norm_position == "pre" else f"{update} s# {norm}"
        order += [steps.replace("#", "₁₂₃"[index]), "x" + "₂₃₄"[index]]
    return " ".join(order)


def check_stack(tab, trace, stack, token_id, embedding):
    """Follows one token from its id through every layer, and returns the vectors of the stack's ending."""
    params = random_params(trace.config)
    inputs = {"t": params["embedding"]["table"][token_id]}
    inputs |= norm_params(params[stack].get("embedding_norm", {}), "₀")
    if trace.config.positions == "learnt":
        assert "p = P[position + 2]" in tab.inner_text(f"#{stack}-embedding")
        inputs["p"] = params[f"{stack}_positions"]["table"][TOKEN + 2]
    elif "position_encoding" in embedding:
        inputs["p"] = embedding["position_encoding"][TOKEN]
    x = check_rows(tab, f"#{stack}-embedding", inputs)[1]["x₁"]
    for index, arrays in enumerate(getattr(trace, stack)):
        tab.select_option(f"#{stack}-layer", label=str(index + 1))
        order, whole = check_rows(tab, f"#{stack}-stages", layer_inputs(params[stack][f"layer_{index}"], arrays, x))
        assert order == running_order(trace.config, arrays)
        x = whole[order.split()[-1]]
    return check_rows(tab, f"#{stack}-ending", {"x": x} | norm_params(params[stack].get("norm", {}), ""))[1]


def check_choice(tab, trace, o):
    embedding = random_params(trace.config)["embedding"]
    dot_products = embedding.get("kernel", embedding["table"])[trace.likeliest_ids[TOKEN]] @ o
    logsumexp = float(tab.inner_text("#logsumexp"))
    *rows, others = [row.split("\t") for row in tab.locator("#likeliest tbody tr").all_inner_texts()]
    percentages = [float(row[-1].rstrip("%")) for row in [*rows, others]]
    assert sum(percentages) == pytest.approx(100)
    for (_, *numbers, _), dot_product, percentage in zip(rows, dot_products, percentages, strict=False):
        *terms, logit = map(float, numbers)
        assert float(numbers[0]) == pytest.approx(dot_product, abs=1e-3)
        assert len(terms) == (2 if trace.config.output_bias else 0)
        assert not terms or sum(terms) == pytest.approx(logit, abs=2e-4)
        assert percentage == pytest.approx(100 * np.exp(logit - logsumexp), abs=0.11)
    assert f"writes {trace.output_pieces[TOKEN]} (" in tab.inner_text("#choice")


@pytest.mark.parametrize("family", CONFIGS)
def test_a_tokens_rows_follow_from_the_numbers_shown(browse, family):
    trace = long_trace(family)
    tab = browse(trace)
    tab.locator("#embedding-tokens button").nth(TOKEN).click()
    tab.fill("#step", str(TOKEN + 1))
    check_stack(tab, trace, "encoder", trace.source_ids[TOKEN], trace.embedding)
    ending = check_stack(tab, trace, "decoder", trace.output_ids[TOKEN - 1], trace.decoder_embedding)
    check_choice(tab, trace, ending["o"])
