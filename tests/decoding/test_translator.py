import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.compiling import programs_made
from tests.support.runs import SOURCES, TARGETS
from transformer import TransformerError, Translation
from transformer.data.store import TokenStore
from transformer.decoding.options import resolve_options
from transformer.decoding.results import has_repetition
from transformer.decoding.scoring import score_pairs
from transformer.decoding.translator import Translator
from transformer.engine.scheduler import Scheduler
from transformer.loading import read_model
from transformer.parallel.devices import local_devices
from transformer.text.normalize import INVISIBLE_CHARACTERS, corpus_statistics


def test_a_trained_model_translates_unseen_sentences(model):
    assert sum(map(str.__eq__, model.translate(SOURCES[:100]), TARGETS)) >= 80


def test_the_searchs_score_equals_scoring_the_pair(model):
    pipeline = model.pipeline({})
    sentences = [line.sentences[0] for line in pipeline.prepare(SOURCES[:100])]
    # Ids are compared, since a model may write a text with other tokens than the tokenizer would choose.
    outputs = [best.ids for (best,) in pipeline.search(sentences)]
    forced = score_pairs(model.device_model, TokenStore.of([sentence.ids for sentence in sentences], outputs))
    assert [each.score for each in model.translate_detailed(SOURCES[:100])] == pytest.approx(forced, abs=1e-3)


def test_option_values_compile_nothing(model):
    random = np.random.default_rng(0)

    def some_options(kind):
        lengths = {"min_length": random.integers(10), "max_length": random.integers(10, 60 if kind == 2 else 2048)}
        shared = lengths | {"forced_start": TARGETS[random.integers(500)][: random.integers(5)]}
        return (
            shared
            | [
                {
                    "alpha": random.uniform(0, 1),
                    "length_penalty": random.choice(["paper", "average"]),
                    "stopping": "finished",
                },
                {"beam": 1, "repetition_penalty": random.uniform(1.1, 2), "no_repeat_ngram": random.integers(1, 9)},
                {
                    "temperature": random.uniform(0.5, 2),
                    "top_k": random.integers(1, 300),
                    "top_p": random.uniform(0.5, 1),
                },
            ][kind]
        )

    for kind in range(3):
        model.translate(SOURCES[:1], **some_options(kind))
    with programs_made() as made:
        for options in (some_options(count % 3) for count in range(200)):
            (found,) = model.translate_detailed(SOURCES[:1], **options)
            assert found.text.startswith(options["forced_start"])
            assert options["min_length"] < found.output_tokens <= options["max_length"]
        assert not made
        jax.jit(lambda: 0)()
        assert made


def test_blank_lines_stay_blank_and_the_model_is_not_run(model, monkeypatch):
    monkeypatch.setattr(Scheduler, "start_round", None)
    assert model.translate_detailed(["", " \t", "\u3000"], prefix="translate: ") == [Translation()] * 3
    assert model.translate([]) == []


def test_a_long_line_is_split_translated_whole_and_flagged(model):
    (long,) = model.translate_detailed([" ".join(SOURCES[:12])])
    assert long.text == "".join(model.translate(SOURCES[:12]))
    assert long.flags == ["split"]


def test_sentences_are_split_on_request_and_each_gets_the_prefix(model):
    apart = model.translate_detailed(SOURCES[:2], prefix="Now ")
    (joined,) = model.translate_detailed([" ".join(SOURCES[:2])], prefix="Now ", split_sentences=True)
    assert joined.text == "".join(each.text for each in apart)
    assert joined.input_tokens == sum(each.input_tokens for each in apart)


def test_a_forced_start_begins_the_line_and_not_each_sentence(model):
    (joined,) = model.translate([" ".join(SOURCES[:2])], forced_start="猫", split_sentences=True)
    assert joined == model.translate(SOURCES[:1], forced_start="猫")[0] + model.translate(SOURCES[1:2])[0]


def test_the_length_at_which_lines_are_split_can_be_set(model):
    two = [" ".join(SOURCES[:2])]
    longer = max(map(len, model.tokenizer.encode_source(SOURCES[:2])))
    (split,) = model.translate_detailed(two, max_source_length=longer)
    assert (split.text, split.flags) == ("".join(model.translate(SOURCES[:2])), ["split"])
    assert "split" not in model.translate_detailed([" ".join(SOURCES[:6])], max_source_length=200)[0].flags


def test_spacing_and_typography_change_nothing(model):
    line = SOURCES[0]
    variants = [f"\t{line}", f" {line} ", line.replace(" ", "\u00a0"), line.replace(" ", " \u200b "), f"\ufeff{line}"]
    (plain,) = model.translate_detailed([line])
    texts = [f"\t{plain.text}", f" {plain.text} ", *[plain.text] * 3]
    score = pytest.approx(plain.score, abs=1e-3)
    assert model.translate_detailed(variants) == [replace(plain, text=text, score=score) for text in texts]


def test_a_line_without_words_is_copied_and_flagged(model):
    lines = ["-", "42", "...", "3.5 %", "👩‍🔬"]
    assert model.translate_detailed(lines) == [Translation(line, flags=["no_words"]) for line in lines]
    (numbered,) = model.translate([f"{SOURCES[0]} 42."], split_sentences=True)
    assert numbered == model.translate(SOURCES[:1])[0] + "42."


def test_a_model_trained_on_lines_without_words_only_flags_them(run_folder):
    stored = read_model(run_folder)
    sums = stored.with_generation(source_habits=corpus_statistics(["1 + 2", "one and two"]))
    (found,) = Translator(sums, "float32", local_devices(2)).translate_detailed(["1 + 2"])
    assert "no_words" in found.flags
    assert found.output_tokens > 0


def test_output_at_the_cap_is_flagged(model):
    (cut,) = model.translate_detailed(SOURCES[:1], max_length=2)
    assert (cut.output_tokens, cut.flags) == (2, ["truncated"])


def test_output_that_loops_is_flagged(model):
    (looping,) = model.translate_detailed(SOURCES[:1], beam=1, forced_start="我们买猫。" * 5)
    assert looping.text.startswith("我们买猫。" * 5)
    assert "repetition" in looping.flags
    assert all(map(has_repetition, ([7] * 8, [1, 2] * 4, [1, 2, 3] * 3)))
    assert not any(map(has_repetition, ([7] * 7, [1, 2, 3, 1, 2, 3, 1, 2])))
    assert not has_repetition([1, 2, 3, 1, 2, 3, 4, 5, 5, 5])


@pytest.mark.parametrize("task", ["translate", "summarize", "generate"])
def test_a_line_break_that_the_model_writes_stays_and_the_score_is_that_of_the_text(model, task):
    (found,) = model.translate_detailed(SOURCES[:1], beam=1, forced_start="我\n们\u2028去", task=task)
    assert found.text.startswith("我\n们\u2028去")
    assert [found.score] == pytest.approx(model.score(SOURCES[:1], [found.text]), abs=1e-2)


def test_a_model_that_favours_stopping_still_writes(run_folder):
    stored = read_model(run_folder)
    bias = stored.params["embedding"]["table"][:, 0] * 0
    bias[stored.config.end_id] = 50
    params = stored.params | {"embedding": stored.params["embedding"] | {"bias": bias}}
    eager = replace(stored, config=replace(stored.config, output_bias=True), params=params)
    found = Translator(eager, "float32", local_devices(2)).translate_detailed(SOURCES[:5])
    assert all(each.text.strip() and each.output_tokens == 2 for each in found)


@settings(max_examples=25)
@given(st.lists(st.text(max_size=40) | st.sampled_from([*SOURCES[:5], "</s>", "<pad>"]), max_size=6))
def test_one_output_for_each_line_in_order(model, lines):
    found = model.translate_detailed(lines, beam=1)
    assert len(found) == len(lines)
    for line, translation in zip(lines, found, strict=True):
        assert bool(translation.text) == bool(line.translate(dict.fromkeys(map(ord, INVISIBLE_CHARACTERS))).strip())
        (alone,) = model.translate_detailed([line], beam=1)
        assert (translation.text, translation.score) == (alone.text, pytest.approx(alone.score, abs=1e-3))


def test_sampling_depends_on_the_seed_and_line_number_alone(model):
    def sample(lines, seed):
        return model.translate(lines, temperature=2.0, seed=seed)

    first = sample(SOURCES[:1] * 6, seed=1)
    assert len(set(first)) > 1
    assert sample(["", *SOURCES[:1] * 5], seed=1)[1:] == first[1:]
    assert sample(SOURCES[:1] * 6, seed=2) != first


def test_streaming_is_lazy(model, monkeypatch):
    monkeypatch.setattr("transformer.decoding.translator.WINDOW_LINES", 4)
    endless = model.stream(itertools.cycle(SOURCES))
    assert [each.text for each in itertools.islice(endless, 6)] == model.translate(SOURCES[:6])


@pytest.mark.parametrize(
    ("lines", "options", "cause"),
    [
        ("one string", {}, "list"),
        ({"k": "text"}, {}, "not a dict"),
        ([None], {}, "Line 1 is NoneType"),
        (["a", "b" * 100_001], {}, "Line 2.*100,000"),
        (["a"], {"baem": 2}, "Did you mean 'beam'"),
        (["a"], {"num_beams": 2}, "Did you mean 'beam'"),
        (["a"], {"length_penalty": 1.0}, "Its exponent is alpha"),
        (["a"], {"task": "chat"}, "one of generate, summarize, translate"),
        (["a"], {"protect": False, "protect_pattern": ["a"]}, "can't go with --no-protect"),
        (["a"], {"beam": 1000}, "64"),
        (["a"], {"language": "zz"}, "--language can't be 'zz'"),
        (["a"], {"beam": 2, "n_best": 3}, "--n-best"),
        (["a"], {"beam": 2, "top_k": 3}, "sampling"),
        (["a"], {"min_length": 9, "max_length": 3}, "--min-length"),
        (["a"], {"prefix": "many words " * 50}, "--prefix"),
    ],
)
def test_mistakes_are_refused(model, lines, options, cause):
    with pytest.raises(TransformerError, match=cause):
        model.translate(lines, **options)


def test_the_users_settings_beat_the_models():
    assert resolve_options({}, {"beam": 6}).beam == 6
    assert resolve_options({"beam": 2, "prefix": None}, {"beam": 6, "sample": True, "prefix": "p"}) == resolve_options(
        {}, {"beam": 2, "prefix": "p"}
    )
