"""How a run's model is to be decoded, as learnt from its data."""

from dataclasses import replace

import numpy as np

from transformer.data.store import TokenStore
from transformer.decoding.lengths import most_tokens
from transformer.decoding.task import own_task
from transformer.interop.generation import PEER_DEFAULTS
from transformer.rounding import round_up
from transformer.storage.folder import StoredModel, Usage
from transformer.text.language_codes import same_language
from transformer.training.config import TrainConfig

# Summaries have under this share of their sources' tokens. So may translations from a script that the vocabulary
# spells badly, so a model becomes a summariser only if its sources are also longer than sentences are.
SUMMARY_SHARE, DOCUMENT_TOKENS = 0.5, 100
SUMMARY_RULES = ("min_length", "no_repeat_ngram", "alpha")


def learnt_usage(config: TrainConfig, store: TokenStore, model: StoredModel) -> tuple[Usage, list[str]]:
    """Decoding's limits follow the lengths that the model is trained on. Also gives what to tell the user."""
    sources, targets = store.source.lengths, store.target.lengths
    initial, notes = _for_its_task(model, sources, targets)
    if not config.init_from:
        initial = replace(initial, max_source_length=32, length_margin=16, max_output_length=2048)
    usage = replace(
        initial,
        max_source_length=min(max(round_up(sources.max(), 16), initial.max_source_length), most_tokens(model.config)),
        length_margin=max(int(np.quantile(targets - 2 * sources, 0.999, method="higher")) + 8, initial.length_margin),
        max_output_length=max(int(targets.max()), initial.max_output_length),
    )
    if config.init_from and not config.max_source_length and usage.max_source_length > initial.max_source_length:
        notes.append(
            f"Warning: decoding will split only lines of over {usage.max_source_length} tokens, where the initial "
            f"model's limit was {initial.max_source_length}. If this run is too short to teach it such lines, give "
            f"--max-source-length {initial.max_source_length}, here or in decoding."
        )
    return usage, notes


def _for_its_task(model: StoredModel, sources: np.ndarray, targets: np.ndarray) -> tuple[Usage, list[str]]:
    """A model may be taught to summarise, and a summariser may be taught something else."""
    usage, task = model.usage, own_task(model)
    shortens = targets.sum() < SUMMARY_SHARE * sources.sum() and "translat" not in task.prefix.lower()
    languages = task.source_language, task.target_language
    has_documents, crosses = np.median(sources) >= DOCUMENT_TOKENS, all(languages) and not same_language(*languages)
    if shortens and usage.summarises and (has_documents or not crosses):
        least = min(usage.options.get("min_length", 1), int(targets.min()) - 1)
        return replace(usage, options=usage.options | {"min_length": least}), []
    if shortens and has_documents:
        return replace(usage, summarises=True), ["The targets look like summaries, so decoding won't split long lines."]
    if not usage.summarises:
        return usage, []
    options = PEER_DEFAULTS | {name: value for name, value in usage.options.items() if name not in SUMMARY_RULES}
    longest, margin = most_tokens(model.config), Usage.length_margin
    return replace(usage, summarises=False, options=options, max_output_length=longest, length_margin=margin), [
        "The targets don't look like summaries, so decoding will split long lines, and won't use the initial model's "
        "rules for the length of a summary or against repeats."
    ]
