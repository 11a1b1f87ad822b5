"""A small Marian folder with freshly trained SentencePiece files."""

import copy
import functools
import io
import json
from dataclasses import replace

import sentencepiece

from tests.support.models import SHALLOW, random_params
from tests.support.runs import SOURCES, TARGETS
from transformer.interop.families.fairseq import MARIAN_FORMAT
from transformer.interop.generation import read_generation_config
from transformer.storage.folder import StoredModel
from transformer.tokenizers.families import MarianTokenizer


@functools.cache
def tokenizer_files():
    """As in opus-mt: end-of-sentence is 0, and the padding piece is last."""
    files, pieces = {}, ["</s>", "<unk>", ">>cmn<<"]
    for name, texts in (("source.spm", SOURCES), ("target.spm", TARGETS)):
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts), model_writer=model, vocab_size=150, hard_vocab_limit=False, minloglevel=2
        )
        files[name] = model.getvalue()
        processor = sentencepiece.SentencePieceProcessor(model_proto=files[name])
        pieces += [processor.id_to_piece(token) for token in range(3, processor.get_piece_size())]
    ids = {piece: token for token, piece in enumerate(dict.fromkeys([*pieces, "<pad>"]))}
    return files | {"vocab.json": json.dumps(ids).encode()}


def published_settings(pad):
    """The generation settings of opus-mt, with a cap that a random model reaches."""
    rules = {"bad_words_ids": [[pad]], "renormalize_logits": True, "forced_eos_token_id": 0}
    return rules | {"eos_token_id": 0, "num_beams": 4, "max_length": 24}


def small_model():
    """Random weights under which, as in opus-mt, the banned `<pad>` is the likeliest token."""
    tokenizer = MarianTokenizer(tokenizer_files())
    pad = tokenizer.size - 1
    config = replace(SHALLOW, vocab_size=tokenizer.size, positions="sinusoidal_halves")
    config = replace(config, attention_bias=True, output_bias=True, pad_id=pad, start_id=pad, end_id=0)
    params = copy.deepcopy(random_params(config))
    params["embedding"]["table"][pad] = 0
    params["embedding"]["bias"][pad] = 9
    return StoredModel(
        "marian", config, tokenizer, read_generation_config(MARIAN_FORMAT, {}, published_settings(pad)), params
    )


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
