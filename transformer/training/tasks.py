"""The task of a run, and what follows from it: how long a source may be, and how the model decodes."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from transformer.cleaning.filters import PairSample
from transformer.data.corpus import AnyCorpus, Pair, PairCounts, main_corpus, nonempty_pairs
from transformer.data.tasks import SAMPLE_PAIRS, InferredTask, are_paragraphs, task_of_pairs, task_of_prefix
from transformer.decoding.options import Task, max_tokens
from transformer.decoding.tasks import infer_task, stored_prompt
from transformer.storage.folder import GenerationConfig, StoredModel
from transformer.training.spec import RunSpec

PAIRS_READ = 100_000  # The sample is drawn from this many pairs, since a corpus may take long to read.
DESCRIPTIONS: dict[Task, str] = {
    "translate": "Decoding will split text into sentences.",
    "summarize": "Each source is read whole.",
    "generate": "Sources and outputs are left exactly as they are.",
}


class RunTasks(NamedTuple):
    of_corpora: tuple[Task, ...]
    reason: str  # It says why the run's own task was chosen, unless the user named it.
    sample: list[Pair]  # These pairs are from the corpora whose prompt the run stores.


def infer_tasks(spec: RunSpec, initial: StoredModel | None) -> RunTasks:
    """Corpora with the same prompt share a task, since the model can't tell them apart."""
    groups: dict[str, list[AnyCorpus]] = {}
    for corpus in spec.corpora:
        groups.setdefault(str(corpus.prompt), []).append(corpus)
    found = {key: _infer_group(spec, corpora, initial) for key, corpora in groups.items()}
    inferred, sample = found[str(main_corpus(spec.corpora).prompt)]
    return RunTasks(tuple(found[str(corpus.prompt)][0].task for corpus in spec.corpora), inferred.reason, sample)


def _infer_group(
    spec: RunSpec, corpora: Sequence[AnyCorpus], initial: StoredModel | None
) -> tuple[InferredTask, list[Pair]]:
    own = corpora[0].prompt
    # A corpus with its own prefix may be in other languages than the run.
    prompt = own if "prefix" in own else spec.prompt | own
    asked = task_of_prefix(prompt.get("prefix", ""))
    initial_task = infer_task(initial, stored_prompt(initial)) if initial else None
    # The task may decide which of two fields is the source.
    expected = spec.task or asked or initial_task
    pairs, columns = _sample([corpus.for_task(expected) for corpus in corpora])
    if spec.task:
        return InferredTask(spec.task, ""), pairs
    if asked and not (asked == "translate" and spec.source_template):
        return InferredTask(asked, "the prefix asks for it"), pairs
    languages = prompt.get("source_language"), prompt.get("target_language")
    inferred = task_of_pairs(pairs, languages, columns[-1] if columns else "", initial_task)
    if inferred.task == "translate" and spec.source_template:
        return InferredTask("generate", "the sources are built from a template"), pairs
    return inferred, pairs


def _sample(corpora: Sequence[AnyCorpus]) -> tuple[list[Pair], tuple[str, ...] | None]:
    """Return a sample of the corpora's pairs, and the names of the last one's columns."""
    sample, tally = PairSample(SAMPLE_PAIRS), PairCounts()
    for corpus in corpora:
        for _ in sample.observe(itertools.islice(nonempty_pairs(corpus, tally), PAIRS_READ // len(corpora))):
            pass
    return sample.pairs, tally.direction


def with_task(model: StoredModel, spec: RunSpec, sample: Sequence[Pair]) -> StoredModel:
    """The model with the run's task in place of the initial model's."""
    options = {name: value for name, value in model.generation_config.options.items() if name != "split_sentences"}
    sources = [source for source, _ in sample]
    if spec.run_task == "translate" and are_paragraphs(sources, stored_prompt(model).source_language):
        options["split_sentences"] = False
    generation_config = replace(
        model.generation_config, options=options | {"task": spec.run_task}, source_template=spec.source_template
    )
    return replace(model, generation_config=generation_config)


def describe_task(model: StoredModel, reason: str = "") -> str:
    options = model.generation_config.options
    effect = DESCRIPTIONS[options["task"]]
    if options["task"] == "translate" and options.get("split_sentences") is False:
        effect = "The sources are paragraphs, so decoding will not split them."
    return f"Task: {options['task']}" + (f", since {reason} (--task sets another)" if reason else "") + f". {effect}"


def source_limit(spec: RunSpec, model: StoredModel) -> int:
    """The number of tokens up to which a document or a prompt is read."""
    own = max(model.generation_config.max_source_length, GenerationConfig.max_source_length)
    return min(spec.max_source_length or spec.override("max_length") or own, max_tokens(model.config))
