"""Good text that resembles noise is kept, and the noise that it resembles is still caught. It is all model-written."""

from pathlib import Path

import pytest

from tests.cleaning.test_filters import reasons_for
from tests.support.noise import FOREIGN, GOOD, JAPANESE
from transformer.cleaning.filters import check_languages, fit_filters, warn_if_noisy
from transformer.cleaning.matching import Texts
from transformer.data.corpus import PairCounts, PairsInMemory
from transformer.errors import TransformerError

PEOPLE = [("私", "I"), ("彼女", "She"), ("先生", "The teacher"), ("兄", "My brother"), ("その僧", "The monk")]
DEEDS = [
    ("山の上に寺を建てた", "built a temple on the mountain"),
    ("古い本を読んだ", "read an old book"),
    ("京都で生まれた", "was born in Kyoto"),
    ("長い手紙を友人に送った", "sent a long letter to a friend"),
    ("庭の絵を描いた", "painted the garden"),
    ("駅まで歩いた", "walked to the station"),
]
YEARS = range(1900, 1912)
SENTENCES = [
    (f"{year}年、{ja}は{did}。", f"{en} {deed} in {year}.")
    for year in YEARS
    for ja, en in PEOPLE
    for did, deed in DEEDS
]
WITHOUT_KANA = [
    *(
        ("参考文献", "References"),
        ("交通案内", "Directions"),
        ("所在地", "Location"),
        ("生没年不詳。", "Dates unknown."),
    ),
    *(
        ("市立中央図書館", "Central Municipal Library"),
        ("国立大学法学部卒業。", "Studied law at a national university."),
    ),
    *(
        ("本堂：木造平屋建", "Main hall: wooden, one story"),
        ("澤田商店", "Sawada Store"),
        ("中国文学", "Chinese literature"),
    ),
]
NAMES = [
    *(
        ("山川義太郎", "Yoshitaro YAMAKAWA"),
        ("藤原道兼", "FUJIWARA no Michikane"),
        ("若宮神社", "Wakamiya-jinja Shrine"),
    ),
    ("子は高橋直忠、高橋直政、高橋直久。", "He had Naotada TAKAHASHI, Naomasa TAKAHASHI and Naohisa TAKAHASHI."),
    ("北山駅 - 松川駅 - 西浜駅", "Kitayama - Matsukawa - Nishihama"),
]
CHINESE = ["我们明天要去市场。", "這本書很有意思。", "他是我的朋友。", "请关上窗户。", "她在醫院工作。", "你好吗？"]


def test_japanese_without_kana_is_kept_and_chinese_is_not():
    chinese = [(text, "The teacher read it.") for text in CHINESE]
    reasons = reasons_for(SENTENCES + WITHOUT_KANA + chinese)
    assert reasons == [""] * len(SENTENCES + WITHOUT_KANA) + ["wrong_language"] * len(CHINESE)


def test_a_list_of_japanese_titles_is_japanese():
    titles = [
        *WITHOUT_KANA,
        ("駅前広場", "Station square"),
        ("お知らせ", "Announcements"),
        ("営業時間", "Opening hours"),
    ]
    assert fit_filters(titles).source.code == "ja"
    assert set(reasons_for(titles)) == {""}


def test_chinese_may_quote_katakana_but_not_be_japanese():
    pairs = [("We all like this song, Sakura.", "我们都很喜欢这首サクラ。"), ("I read a book.", JAPANESE[0])]
    assert reasons_for(pairs, sample=GOOD) == ["", "wrong_language"]


def test_chinese_that_is_named_japanese_is_refused():
    with pytest.raises(TransformerError, match="is ja, but its targets seem to be in zh"):
        check_languages(fit_filters(GOOD, (None, "ja")), GOOD, (None, "ja"), "pairs")


def test_text_that_is_mostly_names_is_kept_and_foreign_text_in_any_case_is_not():
    assert reasons_for(NAMES, sample=SENTENCES) == [""] * len(NAMES)
    headline = "Meine Schwester liest gern Bücher über alte Städte"
    foreign = [(SENTENCES[0][0], text) for text in (*FOREIGN, headline, headline.upper(), headline.title())]
    assert set(reasons_for(foreign, sample=SENTENCES)) == {"wrong_language"}


def test_short_text_is_rejected_only_on_strong_evidence():
    lines = (Path(__file__).parents[1] / "small/clean.tsv").read_text("utf-8").splitlines()
    pairs = [tuple(line.split("\t")) for line in lines]
    pairs += [("Menu bar", "菜单栏"), ("virus infection", "病毒感染"), ("SSL error: %s", "SSL 错误：%s")]
    assert reasons_for(pairs) == reasons_for(pairs, sample=GOOD + pairs) == [""] * len(pairs)
    foreign = [
        ("Datei nicht gefunden", "找不到文件"),
        ("Guten Morgen.", "早上好。"),
        ("Save the file", "ファイルを保存"),
    ]
    assert reasons_for(foreign, sample=pairs) == ["wrong_language"] * 3


def test_training_does_not_take_titles_and_names_for_noise():
    pairs = SENTENCES + [(f"{ja} {year}", f"{en} {year}") for ja, en in WITHOUT_KANA + NAMES for year in YEARS]
    counts = PairCounts()
    assert len(list(warn_if_noisy(PairsInMemory(pairs), pairs, counts))) > 500 and not counts.warnings


def test_a_gloss_is_not_an_implausible_length_unless_a_side_stops_inside_it():
    gloss = " (a small wooden building where the monks of a temple read and copy their scriptures)"
    pairs = [
        ("経堂を建てた。", f"He built a kyodo{gloss}."),
        ("経堂", "Kyodo"),
        ("経堂（きょうどう、寺", f"Kyodo{gloss}"),
    ]
    assert reasons_for(pairs, sample=SENTENCES) == ["", "", "length"]


def test_sentence_ends_tell_a_lost_sentence_from_a_wordy_translation():
    # The padding makes the corpus's lengths vary, as free translations do.
    sample = [(ja, en[:-1] + " or so" * (number % 7) + ".") for number, (ja, en) in enumerate(SENTENCES)]
    source, start = "1900年、私は古い本を読んだ。", "I read an old book in 1900 or so, when I was still young"
    targets = [f"{start}, and it was long and hard to understand.", f"{start}. And it was long and hard to understand."]
    assert reasons_for([(source, target) for target in targets], sample=sample) == ["", "length"]


def test_sentence_ends_are_ignored_if_one_side_has_none():
    assert fit_filters(GOOD).ratio.counts_sentences
    assert not fit_filters([(source, target[:-1]) for source, target in GOOD]).ratio.counts_sentences


def test_sentence_ends_and_parentheses_are_counted_in_each_text():
    texts = Texts(["It costs 2.50 at a.org... Go!", "", "好。（是的）对吗？", "a (bc", "d) e (f)"])
    assert texts.sentence_ends.tolist() == [2, 0, 2, 0, 0]
    assert texts.open_parentheses.tolist() == [0, 0, 0, 1, 0]
    assert (texts.lengths - texts.lengths_without_asides).tolist() == [0, 0, 8, 0, 3]
