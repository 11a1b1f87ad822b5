import pytest

from transformer import TransformerError
from transformer.evaluation import bleu_metric
from transformer.text.languages import model_language_code
from transformer.tokenizers.families import M2M_100, MBART_50, NLLB_200

MADLAD = ("de", "fr", "fr_CA", "zh", "zh_Hant", "zh_Latn", "no")
OPUS = ("cmn_Hans", "cmn_Hant", "yue", "pt", "pt_BR")
MARIAN = ("por", "pob", "cmn", "cmn_Hans", "cmn_Hant", "srp_Cyrl", "srp_Latn", "jpn", "jpn_Latn", "fr_ca", "fr_CA")
EXPECTED = {
    NLLB_200: {"deu_Latn": "deu_Latn", "de": "deu_Latn", "DE": "deu_Latn", "deu": "deu_Latn", "deu-latn": "deu_Latn"}
    | {"zh-Hant": "zho_Hant", "zh-TW": "zho_Hant", "zh_CN": "zho_Hans", "pt-BR": "por_Latn", "ar": "arb_Arab"}
    | {"fa": "pes_Arab", "prs": "prs_Arab", "sw": "swh_Latn", "nb": "nob_Latn", "tl": "tgl_Latn", "ko": "kor_Hang"}
    | {"ko-KR": "kor_Hang", "ja-JP": "jpn_Jpan", "ak": "aka_Latn", "tw": "twi_Latn", "ff": "fuv_Latn"},
    MBART_50: {"de": "de_DE", "de-AT": "de_DE", "en-US": "en_XX", "zh": "zh_CN", "pt-BR": "pt_XX", "deu_Latn": "de_DE"},
    M2M_100: {"de": "de", "zh-CN": "zh", "zho_Hans": "zh", "nb": "no", "ns": "ns", "fil": "tl", "kor_Hang": "ko"},
    MADLAD: {"fr-FR": "fr", "fr-CA": "fr_CA", "zh": "zh", "zh-TW": "zh_Hant", "zh-Hans": "zh"},
    OPUS: {"zh-CN": "cmn_Hans", "zh-Hant": "cmn_Hant", "pt-PT": "pt", "pt-br": "pt_BR"},
    MARIAN: {"pt-BR": "pob", "pt": "por", "pt-PT": "por", "zh-CN": "cmn_Hans", "zh-TW": "cmn_Hant", "cmn": "cmn"}
    | {"sr-RS": "srp_Cyrl", "ja-JP": "jpn", "fr-CA": "fr_CA"},
    ("zhs", "zht", "por"): {"zh-CN": "zhs", "zh-Hant": "zht", "pt-BR": "por"},
}


@pytest.mark.parametrize("model_codes", EXPECTED, ids=lambda model_codes: model_codes[0])
def test_a_standard_code_finds_the_models_code(model_codes):
    expected = EXPECTED[model_codes]
    assert {code: model_language_code(code, model_codes, "it") for code in expected} == expected


@pytest.mark.parametrize(
    ("model_codes", "code", "message"),
    [
        (NLLB_200, "zh", "it zh fits several .*: zho_Hans, zho_Hant"),
        (NLLB_200, "no", "several .*: nno_Latn, nob_Latn"),
        (OPUS, "zh", "several .*: cmn_Hans, cmn_Hant"),
        (NLLB_200, "deu_Ltan", "nearest: deu_Latn"),
        (NLLB_200, "sr-Latn", "nearest: srp_Cyrl"),
        (NLLB_200, "english", "nearest: eng_Latn"),
        (MBART_50, "zh-Hant", "nearest: zh_CN"),
        (M2M_100, "dee", "no such language. Its nearest: de"),
        (M2M_100, "", "no such language"),
    ],
)
def test_a_code_that_fits_none_or_several_is_refused(model_codes, code, message):
    with pytest.raises(TransformerError, match=message):
        model_language_code(code, model_codes, "it")


def test_the_language_and_not_the_text_chooses_bleus_tokenizer():
    expected = {
        "zh": "zh",
        "zho_Hant": "zh",
        "ja_XX": "char",
        "th": "char",
        "de": "13a",
        "kor_Hang": "13a",
        "ns": "13a",
    }
    assert {code: bleu_metric([["iPhone 15"]], "auto", code).tokenizer_signature for code in expected} == expected
    assert bleu_metric([["iPhone 15"]], "intl", "zh").tokenizer_signature == "intl"
