"""What `--clean` and `--exclude` mean for a run."""

from transformer.data.cleaning.rules import Codes
from transformer.data.cleaning.screening import Screen
from transformer.data.lines import fingerprint, is_stream
from transformer.errors import TransformerError
from transformer.training.inputs import Inputs


def excluded_identities(inputs: Inputs) -> list[str]:
    for path in filter(is_stream, inputs.config.exclude):
        raise TransformerError(f"{path}: training reads --exclude more than once, so it needs a real file.")
    return sorted(set(map(fingerprint, inputs.config.exclude)))


def cleaned_languages(inputs: Inputs) -> list[Codes]:
    """Those that are named for each corpus. One with its own prefix may well be in others than the run's."""
    if not inputs.config.clean:
        return []
    tasks = [each.task if "prefix" in each.task else inputs.config.task | each.task for each in inputs.corpora]
    return [(task.get("source_language"), task.get("target_language")) for task in tasks]


def screen_for(inputs: Inputs, languages: list[Codes]) -> Screen | None:
    config = inputs.config
    if not (config.clean or config.exclude):
        return None
    return Screen(dict(zip(inputs.corpora, languages, strict=False)), config.exclude, config.columns, config.encoding)
