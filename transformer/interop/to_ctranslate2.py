"""Writes a model for CTranslate2, and runs it there for the check."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformer.data.store import Sentences
from transformer.decoding.ready import banned_ids
from transformer.interop.ctranslate2_spec import filled_spec
from transformer.interop.families import FAMILIES
from transformer.storage.folder import StoredModel, Usage
from transformer.terminal import note

TOOLKIT = ("ctranslate2",)
BANS_IN_WEIGHTS = True
# The options that translate_batch takes: our name, and then its name and default.
OPTIONS: dict[str, tuple[str, float]] = {
    "beam": ("beam_size", 2),
    "alpha": ("length_penalty", 1),
    "no_repeat_ngram": ("no_repeat_ngram_size", 0),
    "repetition_penalty": ("repetition_penalty", 1),
    "temperature": ("sampling_temperature", 1),
    "top_k": ("sampling_topk", 1),
    "top_p": ("sampling_topp", 1),
}
USUAL_MOST_TOKENS = 256  # Its max_decoding_length.


def write(model: StoredModel, folder: Path, in_int8: bool = False) -> None:
    config = model.config
    spec = filled_spec(config, model.params, banned_ids(model), in_int8)
    pieces = _pieces(model, range(config.vocab_size))
    spec.register_source_vocabulary(pieces)
    spec.register_target_vocabulary(pieces)
    spec.config.bos_token = spec.config.decoder_start_token = pieces[config.start_id]
    spec.config.eos_token = pieces[config.end_id]
    # It would add a piece to a vocabulary that lacked this one, and our own have no <unk>.
    spec.config.unk_token = pieces[config.pad_id if model.tokenizer.unknown_id is None else model.tokenizer.unknown_id]
    spec.config.add_source_eos = not _files_add_end(model)
    spec.validate()
    spec.optimize()  # Stores equal weights once.
    spec.save(str(folder))
    for name, contents in model.tokenizer.files.items():
        (folder / name).write_bytes(contents)


def score(
    model: StoredModel, folder: Path, sources: Sentences, targets: Sentences, compute_type: str = "float32"
) -> list[float]:
    target_pieces = [_pieces(model, ids[:-1]) for ids in targets]
    results = _load(folder, compute_type).score_batch(_source_pieces(model, sources), target_pieces)
    return [sum(result.log_probs) for result in results]


def decode(
    model: StoredModel, folder: Path, sources: Sentences, first: Sequence[int], most_tokens: int
) -> list[list[int]]:
    """Greedily, and otherwise with the options that a user gets. Each output begins with `first`."""
    results = _load(folder, "float32").translate_batch(
        _source_pieces(model, sources),
        target_prefix=[_pieces(model, first)] * len(sources) if first else None,
        beam_size=1,
        min_decoding_length=len(first) + 1,
        max_decoding_length=most_tokens,
        return_end_token=True,
    )
    ids = {model.tokenizer.piece(token): token for token in range(model.config.vocab_size)}
    return [[ids[piece] for piece in result.hypotheses[0]] for result in results]


def note_what_to_give(model: StoredModel, first: Sequence[int]) -> None:
    """`first` are the tokens with which the model's outputs begin, in the languages of the check."""
    usage, tokenizer = model.usage, model.tokenizer
    if tokenizer.needs_languages:
        start, end = _pieces(model, [*tokenizer.source_start, tokenizer.end_id])
        note(f"Begin each source with its language's token, such as {start!r}, and end it with {end!r}.")
    if first:
        what = "the target language's token, as in " if tokenizer.needs_languages else ""
        note(f"Give translate_batch {what}target_prefix=[{_pieces(model, first)}] * len(sources).")
    if needed := _settings(usage):
        note(f"CTranslate2 stores no generation settings. Give translate_batch the model's: {', '.join(needed)}.")
    if usage.banned_ids and not usage.renormalises:
        note(
            "Warning: CTranslate2 shares out the probability of banned tokens, and this model's settings don't "
            "(renormalize_logits), so its beam search may write other text there."
        )


def _settings(usage: Usage) -> list[str]:
    options = usage.options
    needed = [f"{name}={options[ours]}" for ours, (name, usual) in OPTIONS.items() if options.get(ours, usual) != usual]
    if options.get("min_length", 0) > 1:
        needed.append(f"min_decoding_length={options['min_length']}")
    if usage.max_output_length < USUAL_MOST_TOKENS:
        # It can't force end-of-sentence, so it stops one place earlier.
        needed.append(f"max_decoding_length={usage.max_output_length - usage.forces_end}")
    return needed


def _load(folder: Path, compute_type: str) -> Any:
    import ctranslate2

    return ctranslate2.Translator(str(folder), compute_type=compute_type)


def _pieces(model: StoredModel, ids: Sequence[int]) -> list[str]:
    return list(map(model.tokenizer.piece, ids))


def _source_pieces(model: StoredModel, sources: Sentences) -> list[list[str]]:
    keep_end = _files_add_end(model)
    return [_pieces(model, ids if keep_end else ids[:-1]) for ids in sources]


def _files_add_end(model: StoredModel) -> bool:
    """With --tokenizer, a model of ours has the files of another family."""
    return next(family.files_add_end for family in FAMILIES.values() if family.tokenizer.kind == model.tokenizer.kind)
