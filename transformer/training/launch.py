"""Finds the devices of all hosts, checks that the hosts agree, and sets up the step for those devices."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import jax

from transformer.errors import TransformerError
from transformer.interop.families import FAMILIES
from transformer.kernels.backend import XlaBackend
from transformer.kernels.backend_selection import training_backend
from transformer.kernels.hardware import hardware_of
from transformer.parallel import hosts
from transformer.parallel.devices import Devices, configure, local_devices, on_this_host
from transformer.settings import flag
from transformer.training.optimizer import OptimizerSettings
from transformer.training.record import data_fingerprints
from transformer.training.setup import Run
from transformer.training.spec import FILE_SETTINGS, RunSpec
from transformer.training.step import StepSettings, TokenDropout

# Paths may differ between hosts, since files and models are compared by their contents.
PER_HOST = (
    *(*FILE_SETTINGS, "init_from", "tokenizer", "out", "config", "columns", "encoding"),
    *("coordinator", "hosts", "host_id", "devices", "peer_timeout", "time_limit", "profile", "report_to"),
)
MAX_DIFFERENCES = 5


def all_devices(spec: RunSpec) -> Devices:
    """Join the other hosts, if there are any, and return the devices of them all."""
    configure(spec.devices, exactly=spec.coordinator is not None)
    if spec.coordinator:
        hosts.join(spec.coordinator, spec.hosts, spec.host_id, spec.peer_timeout)
    local = local_devices(spec.devices)
    if jax.process_count() == 1:
        return local
    if len(local) < jax.local_device_count():
        raise TransformerError("With several hosts, each uses all its devices. Leave out --devices.")
    hosts.drop_unshared_cache()
    # A TPU pod lists its devices by their places, but each host must hold consecutive shards.
    return tuple(sorted(jax.devices(), key=lambda device: device.process_index))


def describe_devices(devices: Devices) -> str:
    found, count = hosts.count_devices(), jax.process_count()
    divided = f", {len(devices) // count} in each of {count} processes" if count > 1 else ""
    return f"Devices: {found} found, {len(devices)} used{divided}."


def step_settings(run: Run, devices: Devices) -> StepSettings:
    """Sharding and gradient checkpointing are left for `MemoryOptions` to set."""
    spec, plan, config, family = run.spec, run.plan, run.model.config, FAMILIES[run.model.family]
    local, scales_added_rows = on_this_host(devices), run.trainable.added_rows and not spec.custom_optimizer
    rows = plan.rows // len(devices)
    return StepSettings(
        config,
        check_same_backend(
            training_backend(plan.precision, hardware_of(local[0]), config, local, plan.row_shape, rows)
        ),
        OptimizerSettings(
            spec.optimizer, plan.learning_rate, spec.muon_rate, spec.weight_decay, spec.custom_optimizer, spec.ema
        ),
        spec.label_smoothing,
        spec.clip_norm,
        frozen_rows=family.frozen_rows(config),
        trainable=run.trainable,
        default_learning_rate=family.fine_tuning_learning_rate if scales_added_rows else None,
        token_dropout=TokenDropout(spec.source_dropout, spec.target_dropout),
        custom_loss=spec.custom_loss,
    )


def check_same_backend(backend: XlaBackend) -> XlaBackend:
    """Accelerators' hosts compile together, and would wait for ever for a host that compiles another program."""
    chosen = sorted(set(hosts.from_all_hosts(f"{backend.precision} with {backend.description}")))
    if len(chosen) > 1 and not backend.hardware.is_cpu:
        raise TransformerError(
            f"The hosts chose different kernels: {', and '.join(chosen)}. Give them the same software, or the "
            "same choice with TRANSFORMER_KERNELS=off or --precision float32."
        )
    return backend


def check_same_inputs(spec: RunSpec) -> None:
    """Refuse hosts that have different settings or files, before anything is written."""
    if jax.process_count() == 1:
        return
    files = hosts.on_all_hosts(lambda: data_fingerprints(spec))
    settings = {flag(name): value for name, value in spec.to_json().items() if name not in PER_HOST}
    contents = {
        "training data": (files.training_data, files.tasks),
        "validation data": (files.validation_data, files.more_validation),
        "text of --exclude": files.excluded,
        "use of --init-from or --tokenizer": (bool(spec.init_from), bool(spec.tokenizer)),
    }
    _check_same(settings, contents)


def check_same_plan(run: Run) -> None:
    """Refuse hosts that have read different models under the same settings, or made different plans from them."""
    contents = {"model of --init-from": run.initial_checksum, "tokenizer": run.model.tokenizer.identity()}
    _check_same({f"the plan's {name}": value for name, value in asdict(run.plan).items()}, contents)


def _check_same(settings: Mapping[str, Any], contents: Mapping[str, Any]) -> None:
    """The error shows the values of `settings`, but only the names of `contents`, which are checksums."""
    main, *others = hosts.from_all_hosts({**settings, **contents})
    for host, values in enumerate(others, 1):
        differences = [
            f"the {name} differs" if name in contents else f"{name} is {values.get(name)!r} instead of {main[name]!r}"
            for name in main
            if values.get(name) != main[name]
        ]
        if differences:
            raise TransformerError(
                f"Host {host} disagrees with the first host: {'; '.join(differences[:MAX_DIFFERENCES])}. "
                "Give all hosts the same settings and files."
            )
