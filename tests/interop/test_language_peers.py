"""Compares tokenizers and language tokens with transformers. Run with `make test-peers`."""

from dataclasses import replace

import pytest

import transformer
from tests.support import fairseq
from tests.support.tokenizer_files import KINDS, SENTENCES
from transformer.decoding.tasks import Prompt, with_prompt
from transformer.interop import huggingface_export
from transformer.loading import read_model

pytestmark = pytest.mark.peers

CODES = {
    "nllb": ("eng_Latn", "deu_Latn", "fra_Latn"),
    "m2m100": ("en", "de", "fr"),
    "mbart": ("en_XX", "de_DE", "fr_XX"),
}


def their_tokenizer(folder, source=None, target=None):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, **({"src_lang": source, "tgt_lang": target} if source else {}))


@pytest.mark.parametrize("resaved", [False, True])
@pytest.mark.parametrize("family", KINDS)
def test_ids_and_text_are_those_of_transformers(family, resaved, tmp_path):
    folder = fairseq.write_folder(family, tmp_path)
    theirs = their_tokenizer(folder, *CODES.get(family, ())[:2])
    if resaved:
        for file in set(folder.iterdir()) - {folder / "config.json", folder / "model.safetensors"}:
            file.rename(folder / f"old {file.name}")
        theirs.save_pretrained(folder)
    ours = read_model(folder).tokenizer
    ours = ours.for_languages("en", "de") if family in CODES else ours
    texts = [*SENTENCES, "Two  spaces,\ta tab and ｗｉｄｅ ﬁ.", *["<2de> The house."] * (family == "madlad")]
    # Where SentencePiece spells a character in bytes, as we do, today's transformers loses it.
    texts += ["A 龘龘 b."] * (KINDS[family] != "t5")
    expected = theirs(texts, text_target=texts)
    assert ours.encode_source(texts) == expected["input_ids"]
    assert ours.encode_target(texts) == expected["labels"]
    decoded = theirs.batch_decode(expected["labels"], skip_special_tokens=True)
    assert list(map(ours.decode, expected["labels"])) == [text.strip() for text in decoded]


@pytest.mark.parametrize("family", CODES)
def test_each_line_is_scored_and_decoded_in_its_languages_as_in_transformers(family, tmp_path):
    import torch
    from transformers import AutoModelForSeq2SeqLM

    folder = fairseq.write_folder(family, tmp_path)
    theirs, ours = (
        AutoModelForSeq2SeqLM.from_pretrained(folder).eval(),
        transformer.load(folder, precision="float32", devices=1),
    )
    sources, targets, (english, german, french) = SENTENCES[:3], SENTENCES[3:6], CODES[family]
    scores, texts = [], []
    pairs = [(english, german), (english, french), (french, german)]
    for source, target, pair in zip(sources, targets, pairs, strict=True):
        tokenizer = their_tokenizer(folder, *pair)
        inputs = tokenizer(source, text_target=target, return_tensors="pt")
        with torch.no_grad():
            scores.append(-theirs(**inputs).loss.item() * inputs["labels"].shape[1])
        first = inputs.pop("labels")[0, 0].item()
        (written,) = theirs.generate(**inputs, forced_bos_token_id=first, num_beams=1, max_new_tokens=12)
        texts.append(tokenizer.decode(written, skip_special_tokens=True).strip())
    languages = {"source_language": ["en", "en", "fr"], "target_language": ["de", "fr", "de"]}
    assert ours.score(sources, targets, **languages) == pytest.approx(scores, abs=1e-2)
    assert ours.translate(sources, task="generate", beam=1, max_length=12, **languages) == texts


@pytest.mark.parametrize("family", CODES)
def test_an_exported_tokenizer_has_the_runs_languages(family, tmp_path):
    model, (_, german, french) = read_model(fairseq.write_folder(family, tmp_path / "in")), CODES[family]
    huggingface_export.write(replace(model, generation_config=with_prompt(Prompt("", french, german), model)), tmp_path)
    found, ours = their_tokenizer(tmp_path)(SENTENCES, text_target=SENTENCES), model.tokenizer.for_languages("fr", "de")
    assert (found["input_ids"], found["labels"]) == (ours.encode_source(SENTENCES), ours.encode_target(SENTENCES))
