"""Compares the published BART models with transformers. Run with `pytest -m large`, which downloads 2 GB."""

import os
from pathlib import Path

import jax
import numpy as np
import pytest

import transformer
from tests.support.runs import ROOT

pytestmark = pytest.mark.large

BASE, CNN = "facebook/bart-base", "facebook/bart-large-cnn"
TEXTS, WORDS = int(os.environ.get("BART_TEXTS", "20")), 300


def texts():
    """Join consecutive lines from the file that BART_SENTENCES names, or else from the manual's prose."""
    if named := os.environ.get("BART_SENTENCES"):
        lines = Path(named).read_text("utf-8").splitlines()
    else:
        manual = [path.read_text("utf-8") for path in sorted(ROOT.glob("docs/*.md")) if ".zh." not in path.name]
        paragraphs = [paragraph for page in manual for paragraph in page.split("\n\n")]
        lines = [paragraph for paragraph in paragraphs if paragraph[:1].isupper() and "```" not in paragraph]
    found = [[]]
    for line in lines:
        found[-1] += line.split()
        if len(found[-1]) >= WORDS:
            found.append([])
    assert len(found) > TEXTS
    return [" ".join(words) for words in found[:TEXTS]]


def their_model(name):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    return AutoTokenizer.from_pretrained(name), AutoModelForSeq2SeqLM.from_pretrained(name).eval()


def generate(name, lines):
    """Generate with the model's own settings."""
    tokenizer, model = their_model(name)
    inputs = (tokenizer(line, truncation=True, max_length=1024, return_tensors="pt") for line in lines)
    outputs = (model.generate(**each, max_length=142)[0] for each in inputs)
    return [tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in outputs]


def test_bart_bases_logits_and_output_equal_transformers():
    source, target = "The <mask> of the harbour was closed on Tuesday.", "The mouth of the harbour was closed."
    (tokenizer, theirs), ours = their_model(BASE), transformer.load(BASE, precision="float32")
    expected = theirs(**tokenizer([source], text_target=[target], return_tensors="pt")).logits[0].detach().numpy()
    batch = ours.batch([source], [target])
    found = jax.jit(ours.module.apply)({"params": ours.params}, batch.source, batch.target)
    np.testing.assert_allclose(found[0, : len(expected)], expected, atol=1e-3)
    assert ours.translate([source], max_length=141) == generate(BASE, [source])
    trace = transformer.trace(ours, source)
    assert trace.output == ours.translate([source], beam=1)[0]


def test_bart_large_cnn_gives_transformers_summaries():
    lines = texts()
    expected = generate(CNN, lines)
    found = transformer.load(CNN, precision="float32").translate(lines)
    different = [pair for pair in zip(found, expected, strict=True) if pair[0] != pair[1]]
    print(f"{len(lines) - len(different)} of {len(lines)} summaries are the same.", *different, sep="\n")
    assert len(different) <= len(lines) // 20
