"""`transformer train`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import tyro

from transformer.cli.flags import given_flags, parse
from transformer.data.corpus import Corpus
from transformer.settings import flag
from transformer.training.config import TrainConfig


@dataclass(frozen=True)
class TrainFlags(TrainConfig):
    """Train a Transformer, or go on with the run in --out.

    Settings come from the preset, then from --config, then from flags. The defaults below hold where the
    preset sets nothing; docs/training.md lists the presets.
    """

    corpus: tyro.conf.Suppress[tuple[Corpus, ...]] = ()


def run(arguments: Sequence[str]) -> None:
    flags, given = parse(TrainFlags, "train", arguments), given_flags(arguments)
    given += [name.replace("--no-", "--") for name in given]
    settings: dict[str, Any] = {f.name: getattr(flags, f.name) for f in fields(flags) if flag(f.name) in given}
    config = TrainConfig(**settings)

    from transformer.training.demo import demo_report
    from transformer.training.run import train

    result = train(config)
    if config.corpora[0].is_demo and result.finished and not config.coordinator:
        print(demo_report(result.folder))
