"""Checks settings against the annotations of the dataclass that declares them."""

import difflib
import functools
import os
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, inspect

from transformer.errors import TransformerError

Count = Annotated[int, Meta(ge=1, lt=2**31)]
Natural = Annotated[int, Meta(ge=0, lt=2**31)]
Seed = Annotated[int, Meta(ge=0, lt=2**32)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
# The upper bounds are there to refuse infinity.
Positive = Annotated[float, Meta(gt=0, le=1e12)]
NonNegative = Annotated[float, Meta(ge=0, le=1e12)]

# A string in an annotation is what `--help` shows in place of the flag's value.
File = Annotated[str, "FILE"]
Folder = Annotated[str, "FOLDER"]
ModelName = Annotated[str, "MODEL"]
LanguageCode = Annotated[str, "CODE"]
Encoding = Annotated[str, "ENCODING"]
NO_FLAG = "no flag"  # It marks a setting that only a TOML file or Python can give.

# What transformers, CTranslate2, fairseq and OpenNMT call our settings.
OTHER_NAMES = {
    "beam": "num_beams beam_size beam_width",
    "n_best": "num_return_sequences num_hypotheses nbest",
    "alpha": "lenpen",
    "stopping": "early_stopping",
    "sample": "do_sample sampling",
    "temperature": "sampling_temperature",
    "top_k": "sampling_topk",
    "top_p": "sampling_topp",
    "max_length": "max_new_tokens max_tokens max_decoding_length max_target_length max_seq_length",
    "min_length": "min_new_tokens min_tokens min_decoding_length",
    "max_source_length": "max_input_length truncation",
    "no_repeat_ngram": "no_repeat_ngram_size block_ngram_repeat",
    "forced_start": "target_prefix decoder_input_ids",
    "prefix": "source_prefix prompt",
    "source_language": "src_lang source_lang",
    "target_language": "tgt_lang target_lang forced_bos_token_id",
    "precision": "dtype torch_dtype compute_type fp16 bf16",
    "model": "model_name_or_path",
    "init_from": "model model_name_or_path finetune_from_model",
    "out": "output output_dir save_dir",
    "output": "out",
    "train": "train_file",
    "valid": "validation_file dev",
    "learning_rate": "lr",
    "schedule": "lr_scheduler lr_scheduler_type",
    "epochs": "num_train_epochs num_epochs max_epoch",
    "steps": "train_steps max_update",
    "batch_tokens": "batch_size per_device_train_batch_size max_tokens",
    "accumulate": "gradient_accumulation_steps update_freq accum_count",
    "remat": "gradient_checkpointing",
    "clip_norm": "max_grad_norm",
    "optimizer": "optim",
    "label_smoothing": "label_smoothing_factor",
    "valid_every": "eval_steps valid_steps",
    "save_every": "save_steps",
    "log_every": "logging_steps",
    "keep_latest": "save_total_limit",
    "best_by": "metric_for_best_model",
    "patience": "early_stopping early_stopping_patience",
    "lora_rank": "lora_r",
    "width": "d_model hidden_size",
    "feed_forward": "d_ff ffn_dim intermediate_size",
    "heads": "num_heads num_attention_heads",
}
MIN_SIMILARITY = 0.75  # Below this, the nearest name is unrelated, and suggesting it would mislead.


def flag(name: str) -> str:
    """Return a setting's command-line flag: --batch-tokens for batch_tokens."""
    return "--" + name.replace("_", "-")


def suggest(name: str, known: Collection[str]) -> str | None:
    """Return the setting that an unknown name means, if it is another toolkit's name, a typo or an abbreviation."""
    meanings = {other: ours for ours in known for other in OTHER_NAMES.get(ours, "").split()}
    meanings |= {ours: ours for ours in known}
    similar = difflib.get_close_matches(name.lower(), meanings, 1, MIN_SIMILARITY)
    longer = [ours for ours in known if ours.startswith(name)]
    return meanings.get(name) or (longer[0] if len(longer) == 1 else meanings[similar[0]] if similar else None)


def check_settings(
    settings_class: type, settings: Mapping[str, Any], origin: str = "", spell: Callable[[str], str] = str
) -> dict[str, Any]:
    """Convert the settings to their declared types, and refuse any that is unknown or out of range.

    `origin` is the file that they came from, and `spell` returns a setting's name as the user wrote it.
    """
    hints = type_hints(settings_class)
    where = f"{origin}: " if origin else ""
    converted = {}
    for name, value in settings.items():
        if name not in hints:
            advice = f" Did you mean {meant!r}?" if (meant := suggest(str(name), hints)) else ""
            raise TransformerError(f"{where}unknown setting {name!r}.{advice}")
        try:
            converted[name] = msgspec.convert(_to_builtins(value), hints[name])
        except msgspec.ValidationError as error:
            _check_tables(inspect.type_info(hints[name]), _to_builtins(value), f"{where}[[{name}]]")
            expected = _describe_type(inspect.type_info(hints[name]))
            if name == "length_penalty" and "alpha" in hints and any(map(str.isdigit, str(value))):
                expected += f". Its exponent is {spell('alpha')}"
            elif spell is flag and isinstance(value, list | tuple) and any("," in str(each) for each in value):
                expected += ". Separate them with spaces"
            elif spell is not flag and _is_quoted(value, hints[name]):
                expected += ". Write it without quotes, which make it text"
            raise TransformerError(
                f"{where}{spell(name)} can't be {repr(value)[:200]}. It takes {expected}."
            ) from error
    return converted


@functools.cache
def type_hints(settings_class: type) -> dict[str, Any]:
    return typing.get_type_hints(settings_class, include_extras=True)


def _to_builtins(value: Any) -> Any:
    """Convert paths, numpy numbers and nested settings to the types that a TOML file would give."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [_to_builtins(item) for item in value]
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, Mapping):
        return {name: _to_builtins(item) for name, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _is_quoted(value: Any, hint: Any) -> bool:
    """Whether the value is a string that would be valid as a number or a boolean."""
    try:
        return isinstance(value, str) and msgspec.convert(value, hint, strict=False) is not None
    except msgspec.ValidationError:
        return False


def _check_tables(info: inspect.Type, tables: Any, origin: str) -> None:
    """If the setting is a list of TOML tables, raise an error that names the bad key inside the table."""
    if isinstance(item_info := getattr(info, "item_type", None), inspect.StructType) and isinstance(tables, list):
        for table in tables:
            if isinstance(table, Mapping):
                check_settings(item_info.cls, table, origin)


def _describe_type(info: inspect.Type) -> str:
    """Say which values a type accepts, for an error message."""
    match info:
        case inspect.UnionType(types=members):
            return " or ".join(_describe_type(each) for each in members if not isinstance(each, inspect.NoneType))
        case inspect.LiteralType(values=choices):
            return f"one of {', '.join(map(str, choices))}"
        case inspect.IntType():
            return ("an even number" if info.multiple_of == 2 else "a whole number") + _describe_range(info)
        case inspect.FloatType():
            return "a number" + _describe_range(info)
        case inspect.BoolType():
            return "true or false"
        case inspect.VarTupleType(item_type=item):
            return f"a list, each of whose entries is {_describe_type(item)}"
        case inspect.TupleType(item_types=items):
            return f"{len(items)} values"
        case inspect.StructType(fields=fields):
            return f"a table with {' and '.join(field.name for field in fields if field.required)}"
    return "text"


def _describe_range(info: inspect.IntType | inspect.FloatType) -> str:
    bounds = {"at least": info.ge, "above": info.gt, "at most": info.le, "below": info.lt}
    limits = [f"{words} {bound:,.15g}" for words, bound in bounds.items() if bound is not None]
    return f" that is {' and '.join(limits)}" if limits else ""
