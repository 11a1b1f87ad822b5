"""Hugging Face's generation settings, to and from our decoding defaults."""

from typing import Any

from transformer.interop.families.family import HuggingFaceForm, Settings
from transformer.storage.folder import Usage
from transformer.terminal import note

OPTIONS = {
    "num_beams": "beam",
    "length_penalty": "alpha",
    "min_new_tokens": "min_length",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "repetition_penalty": "repetition_penalty",
    "do_sample": "sample",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
}
# How transformers and CTranslate2 rank hypotheses, and when they stop.
PEER_DEFAULTS = {"length_penalty": "average", "alpha": 1.0, "stopping": "finished"}
NOT_FOLLOWED = ("forced_bos_token_id", "encoder_no_repeat_ngram_size", "begin_suppress_tokens", "sequence_bias")
# Older versions of transformers wrote this default into every config. No model means it.
UNCHOSEN_MAX_LENGTH = 20


def read_usage(form: HuggingFaceForm, settings: Settings, generation: Settings) -> Usage:
    """Older models keep their generation settings in config.json."""
    given = {name: value for name, value in (settings | generation).items() if value is not None}
    options: dict[str, Any] = PEER_DEFAULTS | {
        ours: given[theirs] for theirs, ours in OPTIONS.items() if theirs in given
    }
    if not options.get("sample"):
        options = {name: value for name, value in options.items() if name not in ("temperature", "top_k", "top_p")}
    # Their min_length and max_length count the start token.
    options.setdefault("min_length", max(given.get("min_length", 0) - 1, 1))
    longest = given.get(form.length_setting, 512)
    max_length = given.get("max_length", UNCHOSEN_MAX_LENGTH)
    max_output = given.get("max_new_tokens") or (longest if max_length == UNCHOSEN_MAX_LENGTH else max_length - 1)

    bad_words = given.get("bad_words_ids", [])
    banned = [word[0] for word in bad_words if len(word) == 1] + given.get("suppress_tokens", [])
    ignored = [name for name in NOT_FOLLOWED if given.get(name)]
    ignored += ["bad_words_ids of several tokens"] * any(len(word) > 1 for word in bad_words)
    if ignored:
        note(f"Warning: these generation settings of the model aren't followed: {', '.join(ignored)}.")
    return Usage(longest, form.length_margin, max_output, options, tuple(banned))


def write_generation(usage: Usage) -> Settings:
    settings = {theirs: usage.options[ours] for theirs, ours in OPTIONS.items() if ours in usage.options}
    if settings.get("min_new_tokens") == 1:
        del settings["min_new_tokens"]
    if settings.get("num_beams", 1) > 1:
        settings["early_stopping"] = True
    if usage.banned_ids:
        settings["bad_words_ids"] = [[token] for token in usage.banned_ids]
    return settings | {"max_length": usage.max_output_length + 1}
