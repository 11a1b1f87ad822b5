"""Converts between Hugging Face's generation settings and our GenerationConfig."""

import re
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

from msgspec import Meta

from transformer.decoding.options import GENERATION_NAMES
from transformer.interop.families.family import HuggingFaceFormat, Settings
from transformer.settings import Count, Natural, check_settings
from transformer.storage.folder import GenerationConfig
from transformer.terminal import note

# With these options, our beam search ranks hypotheses and stops as transformers and CTranslate2 do.
TRANSFORMERS_SEARCH_DEFAULTS = {"length_penalty": "average", "alpha": 1.0, "stopping": "finished"}
TRANSFORMERS_TOP_K = 50
# Maps transformers' `early_stopping` to our `stopping`.
STOPPING: dict[bool | str, str] = {True: "finished", False: "heuristic", "never": "bound"}
# We have no counterpart for these settings. Each is listed with the value at which it has no effect.
UNSUPPORTED: Settings = {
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
UNSUPPORTED_IN_SAMPLING: Settings = {
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_p": 0,
    "num_beams": 1,
    "top_h": None,
    "typical_p": 1,
}
# Older versions of transformers wrote this default into every config.json, so it says nothing about the model.
LEGACY_MAX_LENGTH = 20
FORCED_TOKEN_SETTINGS = ("forced_bos_token_id", "forced_eos_token_id")
TASK_PARAMS = "task_specific_params"
SPLIT_SENTENCES = "split_sentences"  # This key is our own. transformers keeps it and ignores it.
TASK_NAMES = {"translate": "translation", "summarize": "summarization", "generate": "text2text-generation"}


@dataclass(frozen=True)
class _SpecialSettings:
    """The settings that don't map directly to an option. Here min_length and max_length count the start token."""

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
    hf_format: HuggingFaceFormat, settings: Settings, generation: Settings, model_name: str = ""
) -> GenerationConfig:
    """`generation` is generation_config.json. `settings` is config.json, where older models keep these settings."""
    merged = _merge_settings(settings, generation)
    values = {field.name: merged[field.name] for field in fields(_SpecialSettings) if field.name in merged}
    special = _SpecialSettings(**check_settings(_SpecialSettings, values, model_name))
    end_ids = _as_tuple(settings.get("eos_token_id", merged.get("eos_token_id", ())))
    if ignored := _unsupported_settings(merged, special, settings, end_ids):
        note(f"Warning: these generation settings of the model aren't followed: {', '.join(ignored)}.")
    max_source_length = settings.get(hf_format.length_setting) or 512
    # As in transformers, end-of-sentence can't be a bad word.
    bad_tokens = [word[0] for word in special.bad_words_ids if len(word) == 1 and word[0] not in end_ids]
    max_output_length = special.max_new_tokens or (special.max_length - 1 if special.max_length else max_source_length)
    summarises = _is_summarizer(hf_format, settings)
    return GenerationConfig(
        max_source_length=max_source_length,
        # How long a summary may be doesn't depend on its source.
        length_margin=max_output_length if summarises else hf_format.length_margin,
        max_output_length=max_output_length,
        options=_decode_options(merged, special) | _exported_task(settings),
        banned_ids=(*bad_tokens, *special.suppress_tokens),
        renormalises=special.renormalize_logits,
        forces_end=bool(end_ids) and _as_tuple(special.forced_eos_token_id) == end_ids,
        forced_first=() if special.forced_bos_token_id is None else (special.forced_bos_token_id,),
        summarises=summarises,
        prefixes=_translation_prefixes(settings),
    )


def task_settings(hf_format: HuggingFaceFormat, generation_config: GenerationConfig) -> Settings:
    """Return the entry of config.json that names a run's task, or another task than the family's default."""
    if stored := generation_config.options.get("task"):
        reads_paragraphs = generation_config.options.get("split_sentences") is False
        return {TASK_PARAMS: {TASK_NAMES[stored]: {}}} | ({SPLIT_SENTENCES: False} if reads_paragraphs else {})
    task = "summarization" if generation_config.summarises else "translation"
    return {} if generation_config.summarises == hf_format.summarises else {TASK_PARAMS: {task: {}}}


def generation_settings(generation_config: GenerationConfig, end_id: int) -> Settings:
    """Return the contents of generation_config.json."""
    settings = {
        theirs: generation_config.options[ours]
        for ours, theirs in GENERATION_NAMES.items()
        if ours in generation_config.options
    }
    if settings.get("min_new_tokens") == _default_min_length(generation_config.renormalises):
        del settings["min_new_tokens"]
    if settings.get("do_sample"):
        settings.setdefault("top_k", 0)
    if settings.get("num_beams", 1) != 1:
        early_stopping = {ours: theirs for theirs, ours in STOPPING.items()}
        settings["early_stopping"] = early_stopping[generation_config.options.get("stopping", "finished")]
    if generation_config.banned_ids:
        settings["bad_words_ids"] = [[token] for token in generation_config.banned_ids]
    if generation_config.renormalises:
        settings["renormalize_logits"] = True
    if generation_config.forced_first:
        (settings["forced_bos_token_id"],) = generation_config.forced_first
    if generation_config.forces_end:
        settings["forced_eos_token_id"] = end_id
    return settings | {"max_length": generation_config.max_output_length + 1}


def _merge_settings(settings: Settings, generation: Settings) -> Settings:
    """Merge the two files' settings, leaving out the defaults that transformers wrote into config.json."""
    legacy_defaults = {"max_length": LEGACY_MAX_LENGTH, "early_stopping": False}
    legacy = {name: value for name, value in settings.items() if value != legacy_defaults.get(name)}
    if generation:
        legacy = {name: value for name, value in legacy.items() if name not in FORCED_TOKEN_SETTINGS}
    elif legacy.get("force_bos_token_to_be_generated"):  # The earliest BART configs use this name.
        legacy.setdefault("forced_bos_token_id", legacy.get("bos_token_id", 0))
    return {name: value for name, value in (legacy | generation).items() if value is not None}


def _exported_task(settings: Settings) -> dict[str, Any]:
    tasks = [task for task, name in TASK_NAMES.items() if settings.get(TASK_PARAMS) == {name: {}}]
    splitting = {SPLIT_SENTENCES: False} if settings.get(SPLIT_SENTENCES) is False else {}
    return {"task": tasks[0]} | splitting if tasks else {}


def _is_summarizer(hf_format: HuggingFaceFormat, settings: Settings) -> bool:
    tasks = settings.get(TASK_PARAMS)
    if tasks and isinstance(tasks, dict):
        return all(task.startswith("summarization") for task in tasks)
    return hf_format.summarises


def _translation_prefixes(settings: Settings) -> dict[str, str]:
    tasks = settings.get(TASK_PARAMS)
    return {
        f"{pair[1]} to {pair[2]}": task["prefix"]
        for name, task in (tasks.items() if isinstance(tasks, dict) else ())
        if (pair := re.fullmatch(r"translation_(\w+)_to_(\w+)", name))
        and isinstance(task, dict)
        and isinstance(task.get("prefix"), str)
    }


def _decode_options(merged: Settings, special: _SpecialSettings) -> dict[str, Any]:
    """The options are validated only when they are used, since a caller may override them."""
    options = TRANSFORMERS_SEARCH_DEFAULTS | {
        ours: merged[theirs] for ours, theirs in GENERATION_NAMES.items() if theirs in merged
    }
    if options.get("sample"):
        options.setdefault("top_k", TRANSFORMERS_TOP_K)
    else:
        options = {name: value for name, value in options.items() if name not in ("temperature", "top_k", "top_p")}
    options["stopping"] = STOPPING[special.early_stopping]
    options.setdefault("min_length", max(special.min_length - 1, _default_min_length(special.renormalize_logits)))
    return options


def _default_min_length(renormalizes: bool) -> int:
    """Outputs are never empty anyway, and a minimum that the model didn't ask for would shift renormalised scores."""
    return 0 if renormalizes else 1


def _unsupported_settings(
    merged: Settings, special: _SpecialSettings, settings: Settings, end_ids: tuple[int, ...]
) -> list[str]:
    neutral = UNSUPPORTED | (UNSUPPORTED_IN_SAMPLING if merged.get("do_sample") else {})
    names = [name for name, value in neutral.items() if merged.get(name, value) != value]
    names += [
        f"{name} other than config.json's"
        for name in ("decoder_start_token_id", "eos_token_id")
        if settings.get(name) is not None and _as_tuple(merged.get(name, settings[name])) != _as_tuple(settings[name])
    ]
    cases = {
        "bad_words_ids of several tokens": any(len(word) > 1 for word in special.bad_words_ids),
        "forced_eos_token_id other than end-of-sentence": _as_tuple(special.forced_eos_token_id) not in ((), end_ids),
    }
    return names + [name for name, applies in cases.items() if applies]


def _as_tuple(one_or_several: Any) -> tuple[int, ...]:
    return tuple(one_or_several) if isinstance(one_or_several, list | tuple) else (one_or_several,)
