"""The devices that a run trains on, which each start settles anew."""

import jax

from transformer import hosts
from transformer.devices import Devices, configure, local_devices
from transformer.errors import TransformerError
from transformer.training.config import TrainConfig


def all_devices(config: TrainConfig) -> Devices:
    configure(config.devices, exactly=config.coordinator is not None)
    if config.coordinator:
        hosts.join(config.coordinator, config.hosts, config.host_id, config.peer_timeout)
    local = local_devices(config.devices)
    if jax.process_count() == 1:
        return local
    if len(local) < jax.local_device_count():
        raise TransformerError("With several hosts, each uses all its devices. Leave out --devices.")
    hosts.drop_unshared_cache()
    return tuple(jax.devices())


def described_devices(devices: Devices) -> str:
    found, count = hosts.devices_found(), jax.process_count()
    divided = f", {len(devices) // count} in each of {count} processes" if count > 1 else ""
    return f"Devices: {found} found, {len(devices)} used{divided}."
