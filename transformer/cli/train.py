"""`transformer train`."""

from collections.abc import Sequence
from dataclasses import dataclass

import tyro

from transformer.benchmark.settings import DryRunSettings
from transformer.cli.flags import chosen, given_flags, parse
from transformer.data.corpus import Corpus
from transformer.errors import TransformerError
from transformer.training.config import TrainConfig


@dataclass(frozen=True)
class TrainFlags(DryRunSettings, TrainConfig):
    """Train a Transformer, or go on with the run in --out.

    Settings come from the preset, then from --config, then from flags. The defaults below hold where the
    preset sets nothing; docs/training.md lists the presets.
    """

    valid: tuple[str, ...] = ()
    """Validation data in the same forms, or named sets: news=a.tsv captions=b.en,b.de. The first chooses the best
    checkpoint. NAME.prefix=TEXT gives a set its own, as do .columns, .encoding, .source-language, .target-language."""
    corpus: tyro.conf.Suppress[tuple[Corpus, ...]] = ()


def run(arguments: Sequence[str]) -> None:
    flags = parse(TrainFlags, "train", arguments)
    # With a file of settings, it takes back that file's.
    if "--exclude" in given_flags(arguments) and not (flags.exclude or flags.config):
        raise TransformerError("--exclude takes one file or more.")
    config = TrainConfig(**chosen(flags, TrainConfig, arguments))
    if flags.dry_run:
        from transformer.benchmark.report import dry_run

        print(dry_run(config, flags))
        return

    if config.prepare_only:
        import jax

        jax.config.update("jax_platforms", "cpu")  # One worker of a TPU pod would wait for the others.

    from transformer.training.train import demo_report, train

    result = train(config)
    if config.corpora[0].is_demo and result.finished and not config.coordinator:
        print(demo_report(result.folder))
