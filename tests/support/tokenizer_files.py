"""Tiny tokenizer files, laid out as the published models' are. They are made offline, and without the package.

`files(name)` gives them, `size(name)` the number of their ids, and `write(name, folder)` writes them. transformers
reads them too. In the package, `import_tokenizer(KINDS[name], files(name), name)` makes the tokenizer.
"""

import functools
import io
import json

import sentencepiece
import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from tests.support.runs import SOURCES, TARGETS
from transformer.tokenizers.families import M2M_100, MBART_50

KINDS = {"bart": "bart", "nllb": "nllb", "m2m100": "m2m100", "mbart": "mbart", "mt5": "t5", "madlad": "t5"}
SENTENCES = [
    "The house is small, isn't it?",
    "We will buy two books at school tomorrow.",
    "Where is the station? It costs 3.50 (or 12).",
    "Das Haus ist klein, und die Straße führt über den Fluß.",
    "Où est la gare ? L'été dernier, j'y suis allé.",
    "Дом маленький, но в нём тепло.",
    "我们明天会在学校买两本书。",
    "駅はどこですか？",
    "البيت صغير جدا.",
    "यह घर छोटा है।",
    "บ้านหลังนี้เล็ก",
]
ALPHABET = " ".join(map(chr, range(33, 127)))
CONTROL = ["<s>", "<pad>", "</s>", "<unk>"]
NLLB_LANGUAGES = [
    *("arb_Arab", "deu_Latn", "eng_Latn", "pes_Arab", "fra_Latn", "hin_Deva", "jpn_Jpan", "nno_Latn", "nob_Latn"),
    *("por_Latn", "prs_Arab", "rus_Cyrl", "tha_Thai", "yue_Hant", "zho_Hans", "zho_Hant"),
]
MADLAD_LANGUAGES = ["de", "en", "fr", "fr_CA", "ru", "zh", "zh_Hant"]
PIECES = 400


def files(name):
    return dict(_made(name)[0])


def size(name):
    return _made(name)[1]


def write(name, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for file, contents in files(name).items():
        (folder / file).write_bytes(contents)
    return folder


@functools.cache
def _made(name):
    made, count = {"bart": _bart, "nllb": _nllb, "m2m100": _m2m100, "mbart": _mbart, "mt5": _mt5, "madlad": _madlad}[
        name
    ]()
    return {file: each if isinstance(each, bytes) else json.dumps(each).encode() for file, each in made.items()}, count


def _texts():
    return [*SOURCES[:100], *TARGETS[:100], *SENTENCES * 3, ALPHABET]


def _sentencepiece(count=PIECES, **settings):
    """The file, and what it holds."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_texts()),
        model_writer=model,
        vocab_size=count,
        hard_vocab_limit=False,
        character_coverage=1,
        num_threads=1,
        minloglevel=2,
        **settings,
    )
    return model.getvalue(), sentencepiece_model_pb2.ModelProto.FromString(model.getvalue())


def _bart():
    inner = tokenizers.Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=PIECES, special_tokens=CONTROL, initial_alphabet=alphabet, show_progress=False
    )
    inner.train_from_iterator(_texts(), trainer)
    inner.add_special_tokens([tokenizers.AddedToken("<mask>", lstrip=True, normalized=True)])
    inner.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    definition = json.loads(inner.to_str())
    model = definition["model"]
    model["vocab"]["<mask>"] = inner.token_to_id("<mask>")
    model["merges"] = [" ".join(merge) for merge in model["merges"]]
    merges = "\n".join(["#version: 0.2", *model["merges"], ""]).encode()
    return {"tokenizer.json": definition, "vocab.json": model["vocab"], "merges.txt": merges}, len(model["vocab"])


def _nllb():
    file, proto = _sentencepiece(model_type="bpe")
    pieces = [entry.piece for entry in proto.pieces[3:]]
    ids = {piece: token for token, piece in enumerate([*CONTROL, *pieces, *NLLB_LANGUAGES, "<mask>"])}
    cuts = [(piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece))]
    merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    inner = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True))
    table = normalizers.Precompiled(proto.normalizer_spec.precompiled_charsmap)
    inner.normalizer = normalizers.Sequence([table, normalizers.Replace(tokenizers.Regex(" {2,}"), " ")])
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    inner.add_special_tokens([*CONTROL, *NLLB_LANGUAGES, tokenizers.AddedToken("<mask>", lstrip=True)])
    return {
        "tokenizer.json": inner.to_str().encode(),
        "sentencepiece.bpe.model": file,
        "tokenizer_config.json": {"tokenizer_class": "NllbTokenizer", "src_lang": None, "tgt_lang": None},
        "special_tokens_map.json": {"additional_special_tokens": NLLB_LANGUAGES, "mask_token": "<mask>"},
    }, len(ids)


def _m2m100():
    file, proto = _sentencepiece(model_type="bpe")
    # The table has an order of its own. The model has 8 more rows than this has ids.
    pieces = [*CONTROL, *sorted(entry.piece for entry in proto.pieces[3:])]
    return {
        "sentencepiece.bpe.model": file,
        "vocab.json": {piece: token for token, piece in enumerate(pieces)},
        "tokenizer_config.json": {"src_lang": None, "tgt_lang": None},
        "special_tokens_map.json": {"additional_special_tokens": [f"__{code}__" for code in M2M_100]},
    }, len(pieces) + len(M2M_100)


def _mbart():
    file, proto = _sentencepiece()
    settings = {"tokenizer_class": "MBart50Tokenizer", "src_lang": "en_XX", "tgt_lang": None, "language_codes": "ML50"}
    return {
        "sentencepiece.bpe.model": file,
        "tokenizer_config.json": settings,
        "special_tokens_map.json": {"additional_special_tokens": MBART_50, "mask_token": "<mask>"},
    }, len(proto.pieces) + 1 + len(MBART_50) + 1


def _mt5():
    file, proto = _sentencepiece(PIECES + 256, byte_fallback=True, pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    settings = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>", "extra_ids": 0}
    return {"spiece.model": file, "tokenizer_config.json": settings}, len(proto.pieces)


def _madlad():
    """<unk> is 0, <s> is 1 and pads, and </s> is 2."""
    tags = [f"<2{code}>" for code in (*MADLAD_LANGUAGES, "translate")]
    file, proto = _sentencepiece(PIECES + 256, byte_fallback=True, user_defined_symbols=tags)
    settings = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<s>", "extra_ids": 0, "legacy": False}
    return {"spiece.model": file, "tokenizer_config.json": settings}, len(proto.pieces)
