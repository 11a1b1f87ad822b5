"""Several models that decode as one, by averaging their probabilities at each step."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from transformer.decoding.options import max_tokens
from transformer.decoding.tasks import stored_prompt
from transformer.decoding.translator import Translator, check_same_ids
from transformer.engine.device_model import DeviceEnsemble, DeviceModel
from transformer.errors import TransformerError
from transformer.parallel.devices import Devices
from transformer.storage.folder import StoredModel


class Ensemble(Translator):
    """It has the first member's generation settings, and its precision."""

    device_model: DeviceEnsemble

    def __init__(self, members: Sequence[tuple[str, StoredModel]], precision: str, devices: Devices) -> None:
        """Each member comes with its name."""
        (first_name, first), *others = members
        for name, other in others:
            _check_compatible(first, other, f"{name} can't be in an ensemble with {first_name}")
        placed = [DeviceModel(first.config, first.params, precision, devices)]
        chosen = placed[0].model_def.backend.precision
        placed += [DeviceModel(other.config, other.params, chosen, devices) for _, other in others]
        super().__init__(first, precision, devices, DeviceEnsemble(placed))

    @functools.cached_property
    def scoring_model(self) -> DeviceModel:
        members = [self.for_scoring(member) for member in self.device_model.members]
        return self.device_model if members == self.device_model.members else DeviceEnsemble(members)

    def encode(self, *_: Any, **__: Any) -> NoReturn:
        raise _needs_one_model("encode")

    @property
    def params(self) -> NoReturn:
        raise _needs_one_model("params")

    def with_params(self, params: Mapping[str, Any], config: Any = None) -> NoReturn:
        raise _needs_one_model("with_params")

    def stored(self) -> NoReturn:
        raise _needs_one_model("Saving or tracing")


def _check_compatible(first: StoredModel, other: StoredModel, refusal: str) -> None:
    if first.tokenizer.identity() != other.tokenizer.identity():
        raise TransformerError(
            f"{refusal}: their vocabularies differ. To share one, give a member's folder as --tokenizer when you train "
            "the other."
        )
    check_same_ids(first.config, other.config, f"{refusal}: it")
    if stored_prompt(first).prefix != stored_prompt(other).prefix:
        raise TransformerError(f"{refusal}: they were trained with different prefixes.")
    if max_tokens(other.config) < max_tokens(first.config):
        raise TransformerError(
            f"{refusal}: it reads at most {max_tokens(other.config):,} tokens. Name it first, so that the ensemble "
            "takes its limits and generation settings."
        )


def _needs_one_model(what: str) -> TransformerError:
    return TransformerError(f"{what} needs one model, and this is an ensemble. Load a member by itself.")
