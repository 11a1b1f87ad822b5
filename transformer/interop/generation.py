"""Hugging Face's generation settings, to and from our decoding defaults."""

import re
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

from msgspec import Meta

from transformer.decoding.options import GENERATION_NAMES
from transformer.interop.families.family import HuggingFaceFormat, Settings
from transformer.settings import Count, Natural, check_settings
from transformer.storage.folder import GenerationConfig
from transformer.terminal import note

# How transformers and CTranslate2 rank hypotheses, and when they stop.
PEER_DEFAULTS = {"length_penalty": "average", "alpha": 1.0, "stopping": "finished"}
PEER_TOP_K = 50
STOPPING: dict[bool | str, str] = {True: "finished", False: "heuristic", "never": "bound"}  # By their early_stopping.
# Each setting that we have no counterpart for, with the value at which it does nothing.
NOT_FOLLOWED: Settings = {
    "begin_suppress_tokens": [],
    "constraints": [],
    "diversity_penalty": 0,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_decoder_ids": [],
    "guidance_scale": 1,
    "max_time": None,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "token_healing": False,
    "watermarking_config": None,
}
NOT_FOLLOWED_IN_SAMPLING: Settings = {
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_p": 0,
    "num_beams": 1,
    "top_h": None,
    "typical_p": 1,
}
# Older versions of transformers wrote this default into every config.json. No model means it.
UNCHOSEN_MAX_LENGTH = 20
FORCED = ("forced_bos_token_id", "forced_eos_token_id")
TASKS = "task_specific_params"


@dataclass(frozen=True)
class Limits:
    """The settings that aren't simply one of our options. Their min_length and max_length count the start token."""

    min_length: Natural = 0
    max_length: Annotated[int, Meta(ge=2)] | None = None
    max_new_tokens: Count | None = None
    bad_words_ids: tuple[tuple[Natural, ...], ...] = ()
    suppress_tokens: tuple[Natural, ...] = ()
    renormalize_logits: bool = False
    forced_bos_token_id: Natural | None = None
    forced_eos_token_id: Natural | tuple[Natural, ...] = ()
    early_stopping: bool | Literal["never"] = True


def read_generation_config(
    form: HuggingFaceFormat, settings: Settings, generation: Settings, model_name: str = ""
) -> GenerationConfig:
    """`settings` is config.json, where older models keep their generation settings."""
    given = _chosen(settings, generation)
    named = {field.name: given[field.name] for field in fields(Limits) if field.name in given}
    limits = Limits(**check_settings(Limits, named, model_name))
    ends = _ids(settings.get("eos_token_id", given.get("eos_token_id", ())))
    if ignored := _not_followed(given, limits, settings, ends):
        note(f"Warning: these generation settings of the model aren't followed: {', '.join(ignored)}.")
    longest = settings.get(form.length_setting) or 512
    # As in transformers, end-of-sentence can't be a bad word.
    bad_tokens = [word[0] for word in limits.bad_words_ids if len(word) == 1 and word[0] not in ends]
    most_written = limits.max_new_tokens or (limits.max_length - 1 if limits.max_length else longest)
    summarises = _summarises(form, settings)
    return GenerationConfig(
        max_source_length=longest,
        # How long a summary may be doesn't depend on its source.
        length_margin=most_written if summarises else form.length_margin,
        max_output_length=most_written,
        options=_options(given, limits),
        banned_ids=(*bad_tokens, *limits.suppress_tokens),
        renormalises=limits.renormalize_logits,
        forces_end=bool(ends) and _ids(limits.forced_eos_token_id) == ends,
        forced_first=() if limits.forced_bos_token_id is None else (limits.forced_bos_token_id,),
        summarises=summarises,
        prefixes=_translation_prefixes(settings),
    )


def write_task(form: HuggingFaceFormat, generation_config: GenerationConfig) -> Settings:
    """For config.json, if the model doesn't do what its family is taken to."""
    task = "summarization" if generation_config.summarises else "translation"
    return {} if generation_config.summarises == form.summarises else {TASKS: {task: {}}}


def write_generation(generation_config: GenerationConfig, end_id: int) -> Settings:
    settings = {
        theirs: generation_config.options[ours]
        for ours, theirs in GENERATION_NAMES.items()
        if ours in generation_config.options
    }
    if settings.get("min_new_tokens") == _least_length(generation_config.renormalises):
        del settings["min_new_tokens"]
    if settings.get("do_sample"):
        settings.setdefault("top_k", 0)
    if settings.get("num_beams", 1) != 1:
        theirs = {ours: theirs for theirs, ours in STOPPING.items()}
        settings["early_stopping"] = theirs[generation_config.options.get("stopping", "finished")]
    if generation_config.banned_ids:
        settings["bad_words_ids"] = [[token] for token in generation_config.banned_ids]
    if generation_config.renormalises:
        settings["renormalize_logits"] = True
    if generation_config.forced_first:
        (settings["forced_bos_token_id"],) = generation_config.forced_first
    if generation_config.forces_end:
        settings["forced_eos_token_id"] = end_id
    return settings | {"max_length": generation_config.max_output_length + 1}


def _chosen(settings: Settings, generation: Settings) -> Settings:
    """The settings of both files, without the defaults that transformers writes into config.json unasked."""
    unasked = {"max_length": UNCHOSEN_MAX_LENGTH, "early_stopping": False}
    older = {name: value for name, value in settings.items() if value != unasked.get(name)}
    if generation:
        older = {name: value for name, value in older.items() if name not in FORCED}
    elif older.get("force_bos_token_to_be_generated"):  # The first BARTs' way to say it.
        older.setdefault("forced_bos_token_id", older.get("bos_token_id", 0))
    return {name: value for name, value in (older | generation).items() if value is not None}


def _summarises(form: HuggingFaceFormat, settings: Settings) -> bool:
    tasks = settings.get(TASKS)
    if tasks and isinstance(tasks, dict):
        return all(task.startswith("summarization") for task in tasks)
    return form.summarises


def _translation_prefixes(settings: Settings) -> dict[str, str]:
    tasks = settings.get(TASKS)
    return {
        f"{pair[1]} to {pair[2]}": task["prefix"]
        for name, task in (tasks.items() if isinstance(tasks, dict) else ())
        if (pair := re.fullmatch(r"translation_(\w+)_to_(\w+)", name))
        and isinstance(task, dict)
        and isinstance(task.get("prefix"), str)
    }


def _options(given: Settings, limits: Limits) -> dict[str, Any]:
    """They are checked only when they are used, since a caller may replace them."""
    options = PEER_DEFAULTS | {ours: given[theirs] for ours, theirs in GENERATION_NAMES.items() if theirs in given}
    if options.get("sample"):
        options.setdefault("top_k", PEER_TOP_K)
    else:
        options = {name: value for name, value in options.items() if name not in ("temperature", "top_k", "top_p")}
    options["stopping"] = STOPPING[limits.early_stopping]
    options.setdefault("min_length", max(limits.min_length - 1, _least_length(limits.renormalize_logits)))
    return options


def _least_length(renormalises: bool) -> int:
    """An output holds text in any case, and a minimum that the model didn't ask for would shift renormalised scores."""
    return 0 if renormalises else 1


def _not_followed(given: Settings, limits: Limits, settings: Settings, ends: tuple[int, ...]) -> list[str]:
    idle = NOT_FOLLOWED | (NOT_FOLLOWED_IN_SAMPLING if given.get("do_sample") else {})
    names = [name for name, value in idle.items() if given.get(name, value) != value]
    names += [
        f"{name} other than config.json's"
        for name in ("decoder_start_token_id", "eos_token_id")
        if settings.get(name) is not None and _ids(given.get(name, settings[name])) != _ids(settings[name])
    ]
    cases = {
        "bad_words_ids of several tokens": any(len(word) > 1 for word in limits.bad_words_ids),
        "forced_eos_token_id other than end-of-sentence": _ids(limits.forced_eos_token_id) not in ((), ends),
    }
    return names + [name for name, applies in cases.items() if applies]


def _ids(one_or_several: Any) -> tuple[int, ...]:
    return tuple(one_or_several) if isinstance(one_or_several, list | tuple) else (one_or_several,)
