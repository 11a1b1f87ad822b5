"""A small Marian folder with freshly trained SentencePiece files."""

import io
import json

import sentencepiece

from tests.support.runs import SOURCES, TARGETS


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
