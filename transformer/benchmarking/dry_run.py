"""`train --dry-run`: the plan of a run, and what its step needs, before any of it is paid for."""

import json

from transformer.benchmarking import wording
from transformer.benchmarking.settings import DryRunSettings
from transformer.benchmarking.step import chosen_devices, compile_step
from transformer.errors import TransformerError
from transformer.kernels.hardware import hardware_of
from transformer.storage.checkpoints import saved_steps
from transformer.terminal import duration
from transformer.training.config import TrainConfig
from transformer.training.inputs import gather_inputs
from transformer.training.run.run import draft_run
from transformer.training.run.step_settings import step_settings


def dry_run(config: TrainConfig, settings: DryRunSettings) -> str:
    """Gives what is to be printed."""
    if config.prepare_only:
        raise TransformerError("Give either --dry-run or --prepare-only, not both.")
    if config.coordinator:
        raise TransformerError(
            "A dry run joins no other host, so leave out --coordinator. With --target, --devices counts all the cards."
        )
    inputs = gather_inputs(config, optimizer=None, pairs=None)
    devices = chosen_devices(settings.target, config.devices)
    with draft_run(inputs, hardware_of(devices[0])) as run:
        plan, pairs = run.plan, len(run.data.store)
        compiled = compile_step(
            step_settings(run, devices), plan, run.data, devices, settings.target, config.accumulate
        )
    done, epochs = max(saved_steps(run.folder), default=0), plan.steps / plan.steps_in_epoch

    facts = {"target": settings.target, "pairs_kept": pairs, "steps": plan.steps, "steps_done": done, "epochs": epochs}
    rows = {
        "Pairs kept": f"{pairs:,}",
        "Steps": f"{plan.steps:,}" + (f", of which {done:,} are done" if done else ""),
        "Epochs": f"{epochs:,.1f}",
    } | wording.compiled_rows(compiled)
    if compiled.bound:
        facts["least_run_seconds"] = seconds = (plan.steps - done) * compiled.bound.least_step_seconds
        rows["Least time in all"] = f"{duration(seconds)} for {plan.steps - done:,} steps, by the same bound"
    if not compiled.step.fits:
        more = "a higher --accumulate, or none" if config.accumulate else "--remat or --shard-optimizer"
        rows["To make it fit"] = f"Try {more}."
    return json.dumps(facts | compiled.facts()) if settings.json else wording.table(rows)
