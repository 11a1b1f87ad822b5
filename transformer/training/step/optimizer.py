"""The optimizers, and the schedules of their rates (paper §5.3)."""

from typing import Any, NamedTuple

import jax
import optax

from transformer.model.network import Params
from transformer.storage.base import DOWN, UP
from transformer.training.step.muon import muon

ADAM: dict[str, Any] = {"b1": 0.9, "b2": 0.98, "eps": 1e-9}
MATRICES = ("kernel", "kernel" + DOWN, "kernel" + UP)


class OptimizerSettings(NamedTuple):
    name: str
    learning_rate: float
    muon_rate: float = 0.0
    weight_decay: float = 0.0
    own: optax.GradientTransformation | None = None  # The user's, in place of all the above.


def rate_factor(schedule: str, step: int, warmup_steps: int, steps: int) -> float:
    """The share of the peak rate at a step, counted from 1."""
    if step <= warmup_steps:
        return step / warmup_steps
    if schedule == "constant":
        return 1.0
    if schedule == "inverse_sqrt":
        return (max(warmup_steps, 1) / step) ** 0.5
    return (steps + 1 - step) / (steps + 1 - warmup_steps)


def make_optimizer(settings: OptimizerSettings) -> optax.GradientTransformation:
    """At its peak rate. The step scales the updates, so that extending a run changes no stored state."""
    if settings.own:
        return settings.own
    if settings.name == "adam":
        return optax.adam(settings.learning_rate, **ADAM)
    adamw = optax.adamw(settings.learning_rate, **ADAM, weight_decay=settings.weight_decay, mask=_decayed)
    if settings.name == "adamw":
        return adamw
    return optax.partition({"muon": muon(settings.muon_rate, settings.weight_decay), "adamw": adamw}, _muon_or_adamw)


def decay_in_step(settings: OptimizerSettings) -> float:
    """The share of the embedding that an update of ours takes away, at the peak rate."""
    return 0.0 if settings.name == "adam" else settings.learning_rate * settings.weight_decay


def state_names(settings: OptimizerSettings, state: Any) -> list[str]:
    """The stored name of each of the state's arrays. Ours don't depend on how optax nests its transformations."""
    paths = [path for path, _ in jax.tree.leaves_with_path(state)]
    if settings.own:
        # A chain may hold two states of one kind, which only their places tell apart.
        return [f"own-{jax.tree_util.keystr(path, simple=True, separator='-')}" for path in paths]
    return list(map(_name, paths))


def _name(path: tuple) -> str:
    parts = [getattr(part, "key", None) or getattr(part, "name", "") for part in path]
    return "-".join(part for part in parts if part and not part.startswith("inner_state"))


def _decayed(params: Params) -> Params:
    return jax.tree.map_with_path(lambda path, _: path[-1].key in MATRICES or _name(path) == "embedding-table", params)


def _muon_or_adamw(params: Params) -> Params:
    def label(path: tuple, _: Any) -> str:
        return "muon" if path[-1].key in MATRICES and path[0].key != "embedding" else "adamw"

    return jax.tree.map_with_path(label, params)
