import json
import re

import jax
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.runs import SOURCES, write_lines
from tests.support.spans import check_kept, texts
from transformer import TransformerError
from transformer.text.placeholders import MASK_WORDS, PROBE_NAMES, default_mask_tokens

# With these options, all the tests share one compiled program.
OPTIONS = {"beam": 1, "batch_size": 1, "max_source_length": 64}


@pytest.fixture(scope="module")
def untrained(model):
    random = np.random.default_rng(0)
    return model.with_params(jax.tree.map(lambda leaf: random.normal(0, 0.3, leaf.shape).astype("f4"), model.params))


@settings(max_examples=5, phases=[Phase.generate])
@given(st.lists(texts, min_size=8, max_size=8))
@pytest.mark.slow
def test_any_model_keeps_any_mix_of_spans(model, untrained, lines):
    for each in (model, untrained):
        for line, output in zip(lines, each.translate(lines, protect=True, **OPTIONS), strict=True):
            check_kept(line, output)


def test_the_search_writes_mask_tokens_that_the_model_never_would(model):
    lines = [f"%s {SOURCES[0]} {{name}}", SOURCES[1]]
    plain, protected = (model.translate_detailed(lines, protect=protect, **OPTIONS) for protect in (False, True))
    assert [each.flags for each in plain] == [["lost_span"], []]
    check_kept(lines[0], protected[0].text)
    assert protected[0].flags == [] and protected[1] == plain[1]


def test_details_place_a_mask_token_at_its_span(model):
    line = f"{{name}} {SOURCES[0]}"
    (found,) = model.translate_detailed([line], protect=True, details=True, **OPTIONS)
    assert [found.text] == model.translate([line], protect=True, **OPTIONS)
    assert "{name}" in "".join(dict.fromkeys(found.text[slice(*each.output)] for each in found.tokens if each.output))


def test_a_term_is_used_and_other_lines_are_unchanged(model):
    lines = SOURCES[:12]
    plain = model.translate(lines, **OPTIONS)
    term = lines[0].split()[-1].strip(".?")
    for line, before, after in zip(
        lines, plain, model.translate(lines, glossary={term: "Zebra"}, **OPTIONS), strict=True
    ):
        assert "Zebra" in after if term in line else after == before
    assert model.translate(lines[:1], glossary={term: plain[0][1:3]}, **OPTIONS) == plain[:1]


def test_a_term_in_the_plural_is_used_or_flagged(model):
    line, glossary = "I will buy two cats.", {"cat": "Zebra"}
    assert "Zebra" in model.translate([line], glossary=glossary, **OPTIONS)[0]
    assert "missing_term" in model.translate_detailed([line], glossary=glossary, max_length=2, **OPTIONS)[0].flags


def test_a_term_that_has_no_room_is_flagged_and_a_span_is_placed_all_the_same(model):
    glossary = {SOURCES[0].split()[0]: "Zebra"}
    (found,) = model.translate_detailed(["%s " + SOURCES[0]], glossary=glossary, protect=True, max_length=2, **OPTIONS)
    assert {"missing_term", "guessed_span"} <= set(found.flags) and found.text.count("%s") == 1


def test_a_term_too_long_for_the_search_is_masked_like_a_span(model):
    long = " ".join(["Zebra"] * 9)
    assert long in model.translate(SOURCES[:1], glossary={SOURCES[0].split()[1]: long}, **OPTIONS)[0]


def test_a_term_stays_inside_its_tags(model):
    first, term, *rest = SOURCES[0].split()
    line = f"{first} <b>{term}</b> {' '.join(rest)}"
    pipeline = model.pipeline({"protect": True, "glossary": {term: "Zebra"}, **OPTIONS})
    pipeline._mask_tokens = lambda: default_mask_tokens(bool)  # This model copies brackets only if it is forced to.
    (found,) = pipeline.translate(pipeline.prepare([line]))
    assert re.search("<b>.*Zebra.*</b>", found.text) and "guessed_span" not in found.flags


def test_a_glossary_is_not_applied_to_mask_tokens(model):
    lines = [f"%s {SOURCES[0]}"]
    glossary = dict.fromkeys(set(MASK_WORDS + PROBE_NAMES).difference(SOURCES[0].split()), "Zebra")
    assert model.translate(lines, protect=True, glossary=glossary, **OPTIONS) == model.translate(
        lines, protect=True, **OPTIONS
    )


def test_lines_of_spans_alone_are_copied(model):
    lines = ["<b>%s</b>: {n}", "{0,choice,1#cat|1<cats}"]
    found = model.translate_detailed(lines, protect=True, **OPTIONS)
    assert [each.text for each in found] == lines
    assert [each.flags for each in found] == [["no_words"], ["no_words", "untranslated_span"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"glossary": ["a", "b"]}, "a path or a dict"),
        ({"glossary": {"a": 1}}, "not text"),
        ({"glossary": "missing.tsv"}, "missing.tsv"),
        ({"glossary_columns": ("en", "de")}, "needs a file"),
        ({"protect_pattern": ["("]}, "no regular expression"),
    ],
)
def test_mistakes_are_named(model, options, message):
    with pytest.raises(TransformerError, match=message):
        model.translate(["a"], **options)


def test_the_command_flags_a_lost_span_and_resumes_only_with_the_same_glossary(run_folder, tmp_path, cli):
    source = write_lines(tmp_path / "in.txt", [f"{SOURCES[0]} {{name}}", SOURCES[1]])
    glossary, output = write_lines(tmp_path / "terms.tsv", [f"{SOURCES[0].split()[0]}\tZebra"]), tmp_path / "out"
    command = "decode", "--model", run_folder, "--input", source, "--output", output, "--format", "jsonl"
    command += "--beam", 1, "--batch-size", 1, "--devices", 2, "--precision", "float32", "--glossary", glossary
    command += ("--no-protect",)
    status, _, stderr = cli(*command)
    assert status == 0 and "lost_span on 1" in stderr
    assert "Zebra" in json.loads(output.read_text().splitlines()[0])["text"]
    write_lines(glossary, ["a\tb"])
    status, _, stderr = cli(*command, "--resume")
    assert status == 2 and "have changed: glossary" in stderr
