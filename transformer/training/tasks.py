"""The task of a run, and what follows from it: how long a source may be, and how the model decodes."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from transformer.cleaning.filters import PairSample
from transformer.data.corpus import AnyCorpus, Pair, PairCounts, main_corpus, nonempty_pairs
from transformer.data.tasks import (
    SAMPLE_PAIRS,
    InferredTask,
    are_paragraphs,
    are_prompts,
    task_of_pairs,
    task_of_prefix,
)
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


class Sample(NamedTuple):
    pairs: list[Pair]
    columns: tuple[str, ...]
    characters: set[str]  # These are from all the targets that were read, even outside the sample.


class RunTasks(NamedTuple):
    of_corpora: tuple[Task, ...]
    reason: str  # It says why the run's own task was chosen, unless the user named it.
    sources: list[str]  # This is a sample of the corpora whose prompt the run stores.
    characters: set[str]  # The model must write these itself. In translation, decoding carries them over.


def infer_tasks(spec: RunSpec, initial: StoredModel | None) -> RunTasks:
    """Corpora with the same prompt share a task, since the model can't tell them apart."""
    if spec.pre_trains:
        return RunTasks(tuple("generate" for _ in spec.corpora), "", [], set())
    groups: dict[str, list[AnyCorpus]] = {}
    for corpus in spec.corpora:
        groups.setdefault(str(corpus.prompt), []).append(corpus)
    found = {key: _infer_group(spec, corpora, initial) for key, corpora in groups.items()}
    main, main_sample = found[str(main_corpus(spec.corpora).prompt)]
    return RunTasks(
        tuple(found[str(corpus.prompt)][0].task for corpus in spec.corpora),
        main.reason,
        [source for source, _ in main_sample.pairs],
        {each for inferred, sample in found.values() if inferred.task != "translate" for each in sample.characters},
    )


def _infer_group(
    spec: RunSpec, corpora: Sequence[AnyCorpus], initial: StoredModel | None
) -> tuple[InferredTask, Sample]:
    prompt = spec.prompt_with(corpora[0].prompt)
    asked = task_of_prefix(prompt.get("prefix", ""))
    initial_task = infer_task(initial, stored_prompt(initial)) if initial else None
    # The task may decide which of two fields is the source.
    sample = _sample([corpus.for_task(spec.task or asked or initial_task) for corpus in corpora])
    if spec.task:
        inferred = InferredTask(spec.task, "")
    elif asked:
        inferred = InferredTask(asked, "the prefix asks for it")
    else:
        languages = prompt.get("source_language"), prompt.get("target_language")
        inferred = task_of_pairs(sample.pairs, languages, sample.columns, initial_task)
    if inferred.task == "translate" and not spec.task and (spec.source_template or are_prompts(sample.columns)):
        inferred = InferredTask("generate", "each source is a prompt, which splitting would break")
    return inferred, sample


def _sample(corpora: Sequence[AnyCorpus]) -> Sample:
    sample, tally, characters = PairSample(SAMPLE_PAIRS), PairCounts(), set[str]()
    for corpus in corpora:
        for _, target in sample.observe(itertools.islice(nonempty_pairs(corpus, tally), PAIRS_READ // len(corpora))):
            characters.update(target.strip())
    return Sample(sample.pairs, tally.direction or (), characters)


def with_task(model: StoredModel, spec: RunSpec, sources: Sequence[str]) -> StoredModel:
    """The model with the run's task in place of the initial model's."""
    options = {name: value for name, value in model.generation_config.options.items() if name != "split_sentences"}
    if spec.run_task == "translate" and are_paragraphs(sources, stored_prompt(model).source_language):
        options["split_sentences"] = False
    generation_config = replace(
        model.generation_config, options=options | {"task": spec.run_task}, source_template=spec.source_template
    )
    return replace(model, generation_config=generation_config)


def describe_task(spec: RunSpec, model: StoredModel, reason: str = "") -> str:
    if spec.pre_trains:
        return "Objective: span corruption. Each step hides new spans, and validation always hides the same ones."
    options = model.generation_config.options
    effect = DESCRIPTIONS[options["task"]]
    if options["task"] == "translate" and options.get("split_sentences") is False:
        effect = "The sources are paragraphs, so decoding will not split them."
    return f"Task: {options['task']}" + (f", since {reason} (--task sets another)" if reason else "") + f". {effect}"


def source_limit(spec: RunSpec, model: StoredModel) -> int:
    """The number of tokens up to which a document or a prompt is read."""
    own = max(model.generation_config.max_source_length, GenerationConfig.max_source_length)
    return min(spec.max_source_length or spec.override("max_length") or own, max_tokens(model.config))
