"""What a run asks of its training step."""

import jax

from transformer import hosts
from transformer.devices import Devices
from transformer.errors import TransformerError
from transformer.interop.families import FAMILIES
from transformer.kernels.forms import Kernels
from transformer.kernels.hardware import hardware_of
from transformer.kernels.precision import training_kernels
from transformer.training.run.run import Run
from transformer.training.step.optimizer import OptimizerSettings
from transformer.training.step.step import StepSettings
from transformer.training.step.token_dropout import TokenDropout


def step_settings(run: Run, devices: Devices) -> StepSettings:
    config, plan = run.config, run.plan
    local = tuple(device for device in devices if device.process_index == jax.process_index())
    return StepSettings(
        run.model.config,
        alike_on_all_hosts(training_kernels(plan.precision, hardware_of(local[0]), run.model.config, local)),
        OptimizerSettings(
            config.optimizer, plan.learning_rate, config.muon_rate, config.weight_decay, run.own_optimizer
        ),
        config.label_smoothing,
        config.clip_norm,
        config.remat,
        config.shard_optimizer,
        FAMILIES[run.model.family].frozen_rows(run.model.config),
        run.tuning,
        FAMILIES[run.model.family].fine_tuning_rate if run.tuning.added_rows and not run.own_optimizer else None,
        TokenDropout(config.source_dropout, config.target_dropout),
    )


def alike_on_all_hosts(kernels: Kernels) -> Kernels:
    """Accelerators' hosts compile together, and would wait for ever for one that has another program."""
    chosen = sorted(set(hosts.from_all(f"{kernels.precision} with {kernels.description}")))
    if len(chosen) > 1 and not kernels.hardware.is_cpu:
        raise TransformerError(
            f"The hosts' checks chose differently: {', and '.join(chosen)}. Give them the same software, or the "
            "same choice with TRANSFORMER_KERNELS=off or --precision float32."
        )
    return kernels
