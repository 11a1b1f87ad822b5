"""The weights and optimizer state on the devices, and the compiled step that moves them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from transformer.data.packing import RowShape
from transformer.data.store import TokenStore
from transformer.devices import AXIS, Devices, distribute, parallel, replicate, share
from transformer.errors import TransformerError
from transformer.model.network import Params
from transformer.storage.base import Named, merge_into
from transformer.training.step import sharding
from transformer.training.step.compiling import base_on_devices, step_program
from transformer.training.step.memory import Fit, fit_compiled, shared_bytes
from transformer.training.step.optimizer import make_optimizer, state_names
from transformer.training.step.step import Feed, Outcome, StepSettings


class DeviceState:
    def __init__(
        self,
        settings: StepSettings,
        devices: Devices,
        params: Params,
        named: dict[str, Any] | None = None,
        base: Named | None = None,
    ) -> None:
        """`devices` are those of all hosts. `named` is a checkpoint's optimizer state.

        `params` are the weights that train, and `base` is the rest.
        """
        self.settings, self.devices, self.base = settings, devices, base or {}
        self._places = [place for place, device in enumerate(devices) if device.process_index == jax.process_index()]
        self.local = tuple(devices[place] for place in self._places)
        optimizer = make_optimizer(settings.optimizer)
        self._state_shapes = jax.eval_shape(optimizer.init, params)
        self._names = state_names(settings.optimizer, self._state_shapes)
        if named is None:
            with jax.default_device(self.local[0]):
                state = jax.device_get(optimizer.init(params))
        else:
            state = self._from_named(named)
        if settings.shard_optimizer:
            shards = jax.tree.map(lambda leaf: sharding.in_shards(leaf, len(devices))[self._places], state)
            self._state = distribute(shards, self.local)
        else:
            self._state = replicate(state, self.local)
        self._params = replicate(params, self.local)
        self._base = {name: self._placed(name, like.dtype) for name, like in base_on_devices(settings).items()}

    def _placed(self, name: str, dtype: Any) -> jax.Array:
        """The host keeps its weights as they were given. If a CPU's devices have the same, that is their memory."""
        placed = share(self.base[name].astype(dtype, copy=False), self.local)
        if self.local[0].platform == "cpu" and dtype == self.base[name].dtype:
            self.base[name] = np.asarray(placed)
        return placed

    def feed(
        self,
        store: TokenStore,
        rows: Sequence[Sequence[int]],
        shape: RowShape,
        seeds: np.ndarray,
        accumulate: int,
    ) -> Feed:
        """This host's share of a step's rows, with empty rows added so that they divide evenly."""
        per_device = accumulate * math.ceil(len(rows) / (len(self.devices) * accumulate))
        own = [place * per_device + row for place in self._places for row in range(per_device)]
        own_rows = [rows[row] if row < len(rows) else [] for row in own]
        feed = Feed(store.batch(own_rows, shape, self.settings.model.start_id), seeds.take(own, mode="clip"))
        divided = jax.tree.map(lambda leaf: leaf.reshape(len(self.local), accumulate, -1, *leaf.shape[1:]), feed)
        return distribute(divided, self.local)

    def fit(self, rows: int, shape: RowShape, limit_bytes: int, accumulate: int | None = None) -> Fit:
        """`fit_step`, on these very arrays, so that JAX has the compiled program at hand for the first step."""
        program: Any = step_program(self.settings, self.devices)

        def compiled(count: int) -> Any:
            empty = self.feed(TokenStore.of([], []), [[]] * rows, shape, np.zeros(rows, np.uint32), count)
            return program.lower(*self._arguments(empty, 1.0, 0)).compile()

        device_rows, shared = math.ceil(rows / len(self.devices)), shared_bytes(self.settings, self.local)
        return fit_compiled(compiled, self.settings, device_rows, shape, limit_bytes, accumulate, shared)

    def step(self, feed: Feed, rate_factor: float, stop: int = 0) -> Outcome:
        """Returns at once. Reading the outcome waits for the devices. If either fails, the state is lost."""
        program = step_program(self.settings, self.devices)
        self._params, self._state, outcome = program(*self._arguments(feed, rate_factor, stop))
        return outcome

    def _arguments(self, feed: Feed, rate_factor: float, stop: int) -> tuple[Any, ...]:
        stops = np.full(len(self.local), stop, np.int32)
        return self._params, self._state, self._base, feed, np.float32(rate_factor), stops

    def params(self) -> Params:
        """Those that train."""
        return _copy_to_host(self._params)

    def merged(self, params: Params) -> Params:
        """The whole model's weights, from those that train."""
        return merge_into(dict(self.base), params, self.settings.tuning.added_rows)

    def optimizer_state(self) -> dict[str, Any]:
        """In unsharded shapes, so that any number of devices can go on from it."""
        if not self.settings.shard_optimizer:
            return self._named(_copy_to_host(self._state))
        gather = _compiled_gather(self.devices)

        # An array at a time, since the whole state may not fit on a device.
        def whole(shards: Any, like: Any) -> np.ndarray:
            return sharding.from_shards(np.array(gather(shards)), like)

        return self._named(jax.tree.map(whole, self._state, self._state_shapes))

    def _named(self, state: Any) -> dict[str, Any]:
        return dict(zip(self._names, jax.tree.leaves(state), strict=True))

    def _from_named(self, named: dict[str, Any]) -> Any:
        shapes, structure = jax.tree.flatten(self._state_shapes)
        fits = (
            _is_random_key(like) or named[name].shape == like.shape
            for name, like in zip(self._names, shapes, strict=True)
        )
        if named.keys() != set(self._names) or not all(fits):
            raise TransformerError("The run was begun with another kind of optimizer. Give the same one again.")
        arrays = [named[name] for name in self._names]
        leaves = [
            jax.random.wrap_key_data(a) if _is_random_key(like) else a for a, like in zip(arrays, shapes, strict=True)
        ]
        return jax.tree.unflatten(structure, leaves)


@functools.lru_cache(maxsize=8)
def _compiled_gather(devices: Devices) -> Callable[..., Any]:
    return parallel(lambda shard: jax.lax.all_gather(shard, AXIS), devices, in_axes=0, out_axes=None)


def _copy_to_host(tree: Any) -> Any:
    # A view would share memory that the next step is given to overwrite.
    return jax.tree.map(lambda leaf: np.array(jax.random.key_data(leaf) if _is_random_key(leaf) else leaf), tree)


def _is_random_key(leaf: Any) -> bool:
    """Optimizers that add noise have one in their state, and numpy has no type for it."""
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
