"""`transformer train`."""

from collections.abc import Sequence
from dataclasses import dataclass

import tyro

from transformer.cli.flags import chosen, parse
from transformer.data.corpus import Corpus
from transformer.training.config import TrainConfig


@dataclass(frozen=True)
class TrainFlags(TrainConfig):
    """Train a Transformer, or go on with the run in --out.

    Settings come from the preset, then from --config, then from flags. The defaults below hold where the
    preset sets nothing; docs/training.md lists the presets.
    """

    corpus: tyro.conf.Suppress[tuple[Corpus, ...]] = ()


def run(arguments: Sequence[str]) -> None:
    config = TrainConfig(**chosen(parse(TrainFlags, "train", arguments), TrainConfig, arguments))

    from transformer.training.demo import demo_report
    from transformer.training.train import train

    result = train(config)
    if config.corpora[0].is_demo and result.finished and not config.coordinator:
        print(demo_report(result.folder))
