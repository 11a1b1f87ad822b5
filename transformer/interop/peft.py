"""Reads and writes LoRA adapters in the format of the peft library."""

import functools
import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors.numpy import save_file

from transformer.buckets import connected, run_path
from transformer.errors import TransformerError
from transformer.files import new_folder, write_json
from transformer.interop.families import FAMILIES
from transformer.interop.hub import CONFIG, Repository, read_json
from transformer.interop.importer import import_model
from transformer.interop.weights import WEIGHT_FILES, read_tensors
from transformer.storage.folder import StoredModel, is_model_folder, read_training_record
from transformer.storage.params import DOWN, GAIN, ROWS, UP, LazyArray

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
PREFIX, DOWN_SUFFIX, UP_SUFFIX = "base_model.model.", ".lora_A.weight", ".lora_B.weight"
# With any of these, an adapter is more than one scale times a product of two matrices.
UNSUPPORTED = ("use_dora", "use_qalora", "alpha_pattern", "layer_replication", "alora_invocation_tokens")
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # The others, such as PiSSA, change the base model.
TOLERANCE = 1e-5  # It is relative to a matrix's largest weight.


class Adapter(NamedTuple):
    base_name: str
    base: StoredModel
    factors: dict[str, tuple[np.ndarray, np.ndarray]]  # Each adapted kernel gains up @ down.

    def merged(self, origin: str) -> StoredModel:
        def add(kernel: Any, up: np.ndarray, down: np.ndarray) -> np.ndarray:
            return np.asarray(kernel) + up @ down

        params = flatten_dict(self.base.params, sep="/")
        for name, factors in self.factors.items():
            params[name] = LazyArray(params[name].shape, functools.partial(add, params[name], *factors))
        return replace(self.base, params=unflatten_dict(params, sep="/"), origin=origin)


def is_adapter(name: str) -> bool:
    """A folder that also has a whole model's weights is that model."""
    repository = Repository(name)
    if repository.find_cached(ADAPTER_CONFIG):
        return not any(map(repository.find_cached, WEIGHT_FILES))
    return not repository.find(CONFIG) and bool(repository.find(ADAPTER_CONFIG))


def read_adapter(name: str) -> Adapter:
    repository = Repository(name)
    settings = read_json(repository.require(ADAPTER_CONFIG))
    unsupported = [key for key in UNSUPPORTED if settings.get(key)]
    unsupported += ["peft_type"] * (settings.get("peft_type") != "LORA")
    unsupported += ["init_lora_weights"] * (settings.get("init_lora_weights", True) not in PLAIN_STARTS)
    for key in unsupported:
        raise TransformerError(f"{name}: its setting {key} = {settings.get(key)!r} isn't supported.")
    if not (base_name := settings.get("base_model_name_or_path")):
        raise TransformerError(f"{name}: its {ADAPTER_CONFIG} lacks base_model_name_or_path.")
    base_name += f"@{settings['revision']}" if settings.get("revision") else ""
    try:
        base = import_model(base_name)
    except TransformerError as error:
        raise TransformerError(f"{name} is an adapter for {error}") from error

    tensors, params, factors = read_tensors(repository, ADAPTER_FILES), flatten_dict(base.params, sep="/"), {}
    for kernel, module in _module_names(base).items():
        names = PREFIX + module + UP_SUFFIX, PREFIX + module + DOWN_SUFFIX
        if set(names) <= tensors.keys():
            up, down = (np.asarray(tensors.pop(each)) for each in names)
            if (len(up), down.shape[-1]) != params[kernel].shape or up.shape[-1] != len(down):
                raise TransformerError(f"{name}: its adapter for {module} doesn't fit {base_name}.")
            divisor = len(down) ** 0.5 if settings.get("use_rslora") else len(down)
            factors[kernel] = up * np.float32(settings.get("lora_alpha", 8) / divisor), down
    if tensors or not factors:
        found = f"it has {min(tensors)}" if tensors else "it has none"
        raise TransformerError(f"{name}: only adapters of the layers' matrices are supported, and {found}.")
    return Adapter(base_name, base, factors)


def export_adapter(name: str, checkpoint: str | int, model: StoredModel, output: Path) -> str:
    """Write the adapter that turns its base into `model`, which was read from `name`. Returns the base's name."""
    with connected(folder := run_path(name)):
        is_run = is_model_folder(folder)
        if not (is_run or is_adapter(name)):
            raise TransformerError(f"{name}: is neither a run with --lora-rank nor an adapter.")
        adapter = _adapter_of_run(folder, checkpoint) if is_run else read_adapter(name)
    _check_equal(adapter, model, name)
    rank, modules, tensors = max(len(down) for _, down in adapter.factors.values()), _module_names(adapter.base), {}
    for kernel, (up, down) in adapter.factors.items():
        padding = (0, rank - len(down))
        tensors[PREFIX + modules[kernel] + UP_SUFFIX] = np.pad(up, ((0, 0), padding))
        tensors[PREFIX + modules[kernel] + DOWN_SUFFIX] = np.pad(down, (padding, (0, 0)))
    is_folder = os.path.isdir(base := os.path.expanduser(adapter.base_name))
    base, _, revision = (os.path.abspath(base), "", "") if is_folder else base.partition("@")
    settings = {"peft_type": "LORA", "task_type": "SEQ_2_SEQ_LM", "r": rank, "lora_alpha": rank}
    settings |= {"base_model_name_or_path": base, "revision": revision or None}
    targets = sorted(modules[kernel] for kernel in adapter.factors)
    with new_folder(output) as partial:
        save_file(tensors, partial / ADAPTER_FILES[0], metadata={"format": "pt"})
        write_json(partial / ADAPTER_CONFIG, settings | {"target_modules": targets})
    return base


def _adapter_of_run(folder: Path, checkpoint: str | int) -> Adapter:
    """A run that began from an adapter has both, side by side."""
    from transformer.storage.models import read_unmerged  # Orbax is slow to import.

    settings = (read_training_record(folder) or {}).get("settings", {})
    if not settings.get("lora_rank"):
        raise TransformerError(f"{folder}: is not a run with --lora-rank, so it has no adapter.")
    arrays, start = read_unmerged(folder, checkpoint), settings["init_from"]
    if any(name.endswith(ROWS) for name in arrays):
        raise TransformerError(f"{folder}: has added tokens, which an adapter can't hold. Try --to huggingface.")
    with connected(start_folder := run_path(start)):
        if is_model_folder(start_folder):
            raise TransformerError(f"{folder}: began from one of our runs, which peft can't load as a base.")
    first = read_adapter(start) if is_adapter(start) else Adapter(start, import_model(start), {})
    parts = defaultdict(list, {kernel: [factors] for kernel, factors in first.factors.items()})
    for kernel in [name.removesuffix(UP) for name in arrays if name.endswith(UP)]:
        gain, up, down = (np.asarray(arrays[kernel + suffix]) for suffix in (GAIN, UP, DOWN))
        parts[kernel].append((gain * up, down))
    joined = {kernel: tuple(zip(*each, strict=True)) for kernel, each in parts.items()}
    return first._replace(factors={name: (np.hstack(ups), np.vstack(downs)) for name, (ups, downs) in joined.items()})


def _check_equal(adapter: Adapter, model: StoredModel, name: str) -> None:
    found = flatten_dict(adapter.merged(name).params, sep="/")
    for key, leaf in flatten_dict(model.params, sep="/").items():
        expected, merged = np.asarray(leaf), np.asarray(found.get(key, ()))
        if merged.shape != expected.shape or np.abs(merged - expected).max() > TOLERANCE * np.abs(expected).max():
            raise TransformerError(f"{adapter.base_name} is no longer the model that {name} began from: {key} differs.")


def _module_names(base: StoredModel) -> dict[str, str]:
    """Map each of the layers' kernels to its module in transformers."""
    hf_format = FAMILIES[base.family].hugging_face
    assert hf_format
    names = hf_format.weight_names(base.config).items()
    return {ours: theirs.removesuffix(".weight") for ours, theirs in names if "/layer_" in ours and "/kernel" in ours}
