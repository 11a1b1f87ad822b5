import random

import numpy as np
import pytest
from py3langid.langid import MODEL_FILE, LanguageIdentifier

from tests.support.noise import FOREIGN, GOOD, JAPANESE, RUSSIAN, noise, noisy_pairs
from transformer.cleaning import filters
from transformer.cleaning.filters import PairSample, apply_filters, fit_filters
from transformer.cleaning.langid import load_identifier
from transformer.cleaning.matching import ExcludedTexts, KeySet
from transformer.errors import TransformerError


def reasons_for(pairs, codes=(None, None), sample=None, skip=()):
    fitted = fit_filters(sample or pairs, codes, skip)
    return [reason for _, reasons in apply_filters(pairs, fitted, ExcludedTexts()) for reason in reasons]


@pytest.mark.parametrize("count", [4, 75])
def test_each_kind_gets_its_reason_even_when_half_is_noise(count, monkeypatch):
    monkeypatch.setattr(filters, "CHUNK_CHARACTERS", 9000)
    expected = [""] * len(GOOD) + [reason for reason, pairs in noise(count).items() for _ in pairs]
    assert reasons_for(noisy_pairs(count)) == expected


@pytest.mark.parametrize("rule", filters.RULES)
def test_a_skipped_rule_rejects_nothing_and_leaves_the_others_alone(rule):
    pairs = [*noisy_pairs(4), ("Hello.", " ")]
    changes = zip(reasons_for(pairs), reasons_for(pairs, skip=[rule]), strict=True)
    assert {before for before, after in changes if before != after} == {rule}
    assert rule not in reasons_for(pairs, skip=[rule])


def test_skipping_every_rule_keeps_every_pair():
    assert set(reasons_for(noisy_pairs(4), skip=filters.RULES)) == {""}


def test_an_unknown_rule_is_refused_with_the_known_ones():
    with pytest.raises(TransformerError, match=r"no rule 'language'.*wrong_language"):
        fit_filters(GOOD, skip=["language"])


def test_unusual_but_good_pairs_are_kept():
    odd = [
        *(("Stop!", "停下！"), ("Stop!", "别动！"), ("Halt!", "停下！"), ("Stop?", "停下？"), ("2024", "2024")),
        ("We will buy Microsoft Office.", "我们会买Microsoft Office。"),
        ("THE TEACHER WILL BUY\nA BOOK.", "老师会买\n一本书。"),
    ]
    assert reasons_for(odd, sample=GOOD) == [""] * len(odd)


def test_a_third_of_truncated_targets_does_not_move_the_ratio():
    cut = [(source, target[:3]) for source, target in GOOD[:300]]
    assert fit_filters(GOOD + cut).ratio.usual == pytest.approx(fit_filters(GOOD).ratio.usual, rel=0.03)
    assert reasons_for(GOOD + cut).count("length") > 0.95 * len(cut)


def test_a_corpus_that_is_half_swapped_is_given_one_direction():
    reasons = reasons_for(GOOD[:300] + [pair[::-1] for pair in GOOD[300:]])
    assert (reasons.count(""), reasons.count("swapped")) == (300, 300)


def test_a_named_language_wins_over_the_most_common_one():
    pairs = GOOD[:40] + [(source, JAPANESE[number % 3]) for number, (source, _) in enumerate(GOOD[40:200])]
    assert reasons_for(pairs, ("eng_Latn", "zh-CN")) == [""] * 40 + ["wrong_language"] * 160


def test_copies_are_rejected_when_they_are_most_of_the_corpus():
    assert reasons_for(GOOD[:100] + [(source, source) for source, _ in GOOD]) == [""] * 100 + ["copy"] * len(GOOD)


def test_a_task_within_one_language_keeps_its_copies_and_its_long_answers():
    rng = random.Random(0)
    pairs = [(target, target * rng.choice([1, 1, 2, 4, 9])) for _, target in GOOD]
    assert set(reasons_for(list(dict.fromkeys(pairs)))) == {""}


def test_a_language_that_cannot_be_identified_is_checked_by_its_script():
    pairs = [*GOOD, (RUSSIAN[0], GOOD[0][1])]
    assert reasons_for(pairs, ("mi", None)) == [""] * len(GOOD) + ["wrong_script"]
    assert "mi can't be identified" in fit_filters(pairs, ("mi", None)).notes()[0]


def test_a_transliteration_is_checked_by_its_script():
    lines = [
        "Main kal bazaar jaunga.",
        "Tum kahan rehte ho?",
        "Mujhe chai bahut pasand hai.",
        "Aaj mausam achchha hai.",
    ]
    pairs = [(line, target) for line, (_, target) in zip(lines, GOOD, strict=False)]
    assert reasons_for(pairs, ("hi-Latn", None)) == [""] * 4


def test_the_identifier_agrees_with_the_library():
    texts = [*FOREIGN, *JAPANESE, *RUSSIAN, *GOOD[0], "WIR GEHEN MORGEN IN DIE STADT."]
    library, ours = LanguageIdentifier.from_model_file(MODEL_FILE), load_identifier()
    found = ours.scores(ours.features(texts, is_latin=True)).argmax(1)
    assert [ours.languages[index] for index in found] == [library.classify(text)[0] for text in texts]


def test_keys_are_new_once():
    keys, seen, expected = np.random.default_rng(0).integers(-500, 500, 3000), KeySet(), []
    for index, key in enumerate(keys):
        expected.append(key not in keys[:index])
    assert np.concatenate([seen.add(part) for part in np.array_split(keys, 37)]).tolist() == expected


def test_a_sample_is_the_same_whatever_the_order_and_the_repeats():
    plain, repeated = PairSample(50), PairSample(50)
    assert list(plain.observe(GOOD)) == GOOD
    list(repeated.observe(GOOD[::-1] + GOOD))
    assert len(plain.pairs) == 50 and plain.pairs == repeated.pairs
    assert set(repeated.counts.values()) == {2}
