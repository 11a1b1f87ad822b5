"""The values that a run derives from its data at its first start: its length, batch size and generation config."""

import math
from dataclasses import dataclass, replace

import numpy as np

from transformer.data.batching import RowShape, choose_row_shape, one_pair_row_shape, round_up, rows_in_epoch
from transformer.data.corpus import Corpus
from transformer.data.prepare import PreparedData
from transformer.data.store import TokenStore
from transformer.decoding.options import max_tokens
from transformer.interop.families.family import Family
from transformer.interop.generation import TRANSFORMERS_SEARCH_DEFAULTS
from transformer.kernels.backend_selection import training_precision
from transformer.kernels.hardware import Hardware
from transformer.model.config import ModelConfig
from transformer.model.network import count_params, param_shapes
from transformer.storage.folder import GenerationConfig, StoredModel
from transformer.tokenizers.base import Tokenizer
from transformer.training.spec import RunSpec

MIN_STEPS = 400
LORA_LEARNING_RATE = 2e-3  # It suits every family, since an adapter is scaled by the size of its matrix.
MAX_PARAMS_PER_TOKEN = 50  # Good runs on small corpora have fewer than 10.
TARGETS_SAMPLED = 1_000_000
MAX_UNKNOWN_SHARE = 0.01  # The share of targets with <unk> at which the user is warned.
SUMMARY_OPTIONS = ("min_length", "no_repeat_ngram", "alpha")


@dataclass(frozen=True)
class Plan:
    steps: int
    warmup_steps: int
    learning_rate: float
    valid_every: int
    precision: str
    rows: int  # The global batch size, in rows of packed sentences.
    row_shape: RowShape
    steps_in_epoch: float


def make_plan(spec: RunSpec, data: PreparedData, family: Family, hardware: Hardware) -> Plan:
    shape = (one_pair_row_shape if spec.pre_trains else choose_row_shape)(data.store)
    epoch_rows = rows_in_epoch(data.store, data.corpus_weights, shape)
    epoch_pairs = sum(math.ceil(share.pairs * share.weight) for share in data.corpus_weights)
    row_tokens = data.store.target.lengths.mean() * epoch_pairs / epoch_rows
    wanted = min(spec.batch_tokens / row_tokens, epoch_rows)
    multiple = 4 if wanted > 16 else 1  # A multiple of 4 divides among devices with less padding.
    rows = multiple * max(round(wanted / multiple), 1)
    steps = total_steps(spec, epoch_rows / rows)
    default_rate = LORA_LEARNING_RATE if spec.lora_rank else family.fine_tuning_learning_rate
    return Plan(
        steps=steps,
        warmup_steps=steps // 10 if spec.warmup_steps is None else spec.warmup_steps,
        learning_rate=spec.learning_rate or default_rate,
        valid_every=spec.valid_every or min(math.ceil(steps / 5), 2000),
        precision=training_precision(spec.precision, hardware),
        rows=rows,
        row_shape=shape,
        steps_in_epoch=epoch_rows / rows,
    )


def total_steps(spec: RunSpec, steps_in_epoch: float) -> int:
    """A length that the user set is followed exactly. Only a preset's length is clamped."""
    steps = max(math.ceil(round(spec.epochs * steps_in_epoch, 6)), 1)
    if "epochs" in spec.overrides:
        return spec.steps or min(steps, spec.override("max_steps") or steps)
    if not spec.init_from:
        steps = max(steps, MIN_STEPS, 2 * (spec.warmup_steps or 0))
    return spec.steps or min(steps, spec.max_steps)


def plan_warnings(spec: RunSpec, plan: Plan, model: ModelConfig, store: TokenStore) -> list[str]:
    """Warnings about a plan that will be followed, but is unlikely to be what the user meant."""
    size, tokens = count_params(param_shapes(model)), int(store.target.lengths.sum())
    warnings = []
    if spec.steps and "epochs" in spec.overrides:
        warnings.append("--steps sets the length of this run, so --epochs is not used.")
    corpora = (*spec.corpora, *(each.corpus for each in spec.valid_sets))
    if spec.columns and all(isinstance(each, Corpus) and len(each.find_files().shards[0]) == 2 for each in corpora):
        warnings.append("--columns is not used: of two aligned files, the first is the source.")
    if plan.warmup_steps >= plan.steps:
        warnings.append(f"the run ends during its {plan.warmup_steps:,} warm-up steps. See --warmup-steps.")
    if spec.ema and (span := round(1 / (1 - spec.ema))) > plan.steps / 2:
        warnings.append(
            f"--ema {spec.ema} averages about {span:,} steps, and the run has {plan.steps:,}. Its early parameters "
            "will spoil the average, so choose a lower value."
        )
    if not spec.init_from and spec.preset != "demo" and size > MAX_PARAMS_PER_TOKEN * tokens:
        smaller = "more data" if spec.preset == "tiny" else "--preset tiny"
        warnings.append(
            f"the preset {spec.preset} is too large for the data: {size:,} parameters for {tokens:,} target tokens, "
            f"over {plan.steps / plan.steps_in_epoch:,.0f} epochs. Try {smaller}, or fine-tune with --init-from."
        )
    return [f"Warning: {warning}" for warning in warnings]


def unknown_token_warnings(spec: RunSpec, tokenizer: Tokenizer, store: TokenStore) -> list[str]:
    if tokenizer.unknown_id is None:
        return []
    lengths = store.target.lengths[:TARGETS_SAMPLED]
    is_unknown = store.target.tokens[: lengths.sum()] == tokenizer.unknown_id
    share = np.logical_or.reduceat(is_unknown, np.cumsum(lengths) - lengths).mean()
    if share < MAX_UNKNOWN_SHARE:
        return []
    remedy = "--extend-vocabulary adds the characters that it lacks."
    if spec.tokenizer:
        remedy = "Without --tokenizer, the run trains a vocabulary that can encode any text."
    return [f"Warning: {share:.0%} of the targets have <unk>, so the model can't learn to write them. {remedy}"]


def fit_generation_config(
    spec: RunSpec, store: TokenStore, model: StoredModel, source_limit: int
) -> tuple[GenerationConfig, list[str]]:
    """Set decoding's length limits from the training data. Also returns messages for the user."""
    sources, targets = store.source.lengths, store.target.lengths
    initial, notes = _adapt_to_task(model, targets)
    if not spec.init_from:
        initial = replace(initial, max_source_length=32, length_margin=16, max_output_length=2048)
    max_source_length = max(round_up(sources.max(), 16), initial.max_source_length)
    translates = initial.options["task"] == "translate"
    if not translates:
        # If training cut its sources, decoding cuts them at the same place.
        was_cut = initial.summarises and sources.max() == source_limit
        max_source_length = source_limit if was_cut else max(source_limit, model.generation_config.max_source_length)
    fitted = replace(
        initial,
        max_source_length=min(max_source_length, max_tokens(model.config)),
        length_margin=max(int(np.quantile(targets - 2 * sources, 0.999, method="higher")) + 8, initial.length_margin),
        max_output_length=max(int(targets.max()), initial.max_output_length),
    )
    was_raised = fitted.max_source_length > initial.max_source_length and not spec.max_source_length
    if spec.init_from and translates and was_raised:
        notes.append(
            f"Warning: decoding will read up to {fitted.max_source_length} tokens at once, where the initial "
            f"model's limit was {initial.max_source_length}. If this run is too short to learn such lines, give "
            f"--max-source-length {initial.max_source_length}, here or in decoding."
        )
    return fitted, notes


def _adapt_to_task(model: StoredModel, targets: np.ndarray) -> tuple[GenerationConfig, list[str]]:
    """Fine-tuning may turn a model into a summariser, or a summariser into something else."""
    config = model.generation_config
    summarises = config.options["task"] == "summarize"
    if not config.summarises:
        return replace(config, summarises=summarises), []
    if summarises:
        min_length = min(config.options.get("min_length", 1), int(targets.min()) - 1)
        return replace(config, options=config.options | {"min_length": min_length}), []
    options = TRANSFORMERS_SEARCH_DEFAULTS | {
        name: value for name, value in config.options.items() if name not in SUMMARY_OPTIONS
    }
    longest, margin = max_tokens(model.config), GenerationConfig.length_margin
    return replace(config, summarises=False, options=options, max_output_length=longest, length_margin=margin), [
        "Decoding won't use the initial model's settings for the length of a summary or against repetition."
    ]
