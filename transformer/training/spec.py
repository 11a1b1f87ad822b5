"""RunSpec."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import optax

from transformer.data.corpus import AnyCorpus, Corpus, PairsInMemory
from transformer.errors import TransformerError
from transformer.training.config import TrainConfig, ValidSet, chosen_settings

OUR_OPTIMIZERS_SETTINGS = ("optimizer", "learning_rate", "muon_rate", "weight_decay", "shard_optimizer")
# An optax optimizer has its own schedule. Ours scales its updates only if the user asks for that.
WITH_OWN_OPTIMIZER = {"schedule": "constant", "warmup_steps": 0}


@dataclass(frozen=True)
class Inputs:
    config: TrainConfig
    corpora: tuple[AnyCorpus, ...]
    valid_sets: tuple[ValidSet, ...]
    custom_optimizer: optax.GradientTransformation | None = None

    @property
    def validation(self) -> Corpus | None:
        """The first set's files, unless --valid-split gives the first."""
        return self.valid_sets[0].corpus if self.valid_sets and not self.config.valid_split else None


def gather_inputs(config: TrainConfig, optimizer: Any, pairs: Iterable[Sequence[str]] | None) -> Inputs:
    names_files = bool(config.train or config.corpus)
    if config.valid and not names_files and pairs is None:
        raise TransformerError("--valid needs --train.")
    if optimizer is None and pairs is None:
        return Inputs(config, config.corpora, config.valid_sets)

    chosen = chosen_settings(config) | {"config": None}
    if optimizer is not None:
        _check_own_optimizer(optimizer, chosen)
        chosen = WITH_OWN_OPTIMIZER | chosen
    if pairs is None:
        return Inputs(TrainConfig(**chosen), config.corpora, config.valid_sets, optimizer)
    if names_files:
        raise TransformerError("Give either pairs or the files to train on, not both.")
    if not config.valid:
        for name in filter(chosen.get, ("columns", "encoding", *(() if config.valid_split else ("patience",)))):
            raise TransformerError(f"With pairs, {name} needs valid.")
    sets = config.valid_sets if config.valid else ()
    return Inputs(TrainConfig(**{"preset": "tiny"} | chosen), (PairsInMemory(pairs),), sets, optimizer)


def _check_own_optimizer(optimizer: Any, chosen: dict[str, Any]) -> None:
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise TransformerError(
            f"optimizer takes an optax optimizer, such as optax.lion(1e-4), not {type(optimizer).__name__}. "
            "Ours are named in the settings."
        )
    clashes = [name for name in OUR_OPTIMIZERS_SETTINGS if chosen.get(name) is not None and chosen[name] is not False]
    if clashes:
        raise TransformerError(f"With an optimizer of your own, leave out the settings of ours: {', '.join(clashes)}.")
