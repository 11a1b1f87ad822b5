"""Runs as one of two Slurm tasks. Starting is slow, so it injects every fault in turn and prints the results."""

import contextlib
import errno
import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import jax

import transformer
from transformer.kernels.accelerator.training import AcceleratorTrainingBackend
from transformer.kernels.hardware import Hardware
from transformer.parallel import hosts
from transformer.storage import arrays, checkpoints
from transformer.training import loop, memory
from transformer.training.launch import check_same_backend
from transformer.training.state import TrainState

settings, scratch, host = json.loads(sys.argv[1]), Path(sys.argv[2]), int(os.environ["SLURM_PROCID"])


def try_training(out, **changes):
    try:
        return transformer.train(settings | {"out": scratch / out} | changes).step
    except (Exception, SystemExit) as error:
        return f"{type(error).__name__}: {error}"


def keeps_cache(folder):
    jax.config.update("jax_enable_compilation_cache", True)
    jax.config.update("jax_compilation_cache_dir", folder and str(folder))
    hosts.drop_unshared_cache()
    jax.jit(lambda x: x * len(str(folder)))(1.0)
    hosts.from_all_hosts(None)  # The main host has now written the program, if it is going to.
    return [jax.config.values["jax_enable_compilation_cache"], bool(folder and any(folder.glob("*-cache")))]


def read_on_the_main_host_only(*arguments, real=arrays.read_shards):
    if host:
        raise FileNotFoundError("It isn't there yet.")
    return real(*arguments)


def signal_in_validation(*arguments):
    arguments[-1](lambda _: signal.raise_signal(signal.SIGHUP) if host else None)


results = {}
with mock.patch.object(hosts, "SHARED_FOLDER_TIMEOUT", 0.2):
    results["unshared"] = try_training(f"disk{host}")
results["gpus"] = jax.config.values["jax_cuda_visible_devices"]
with mock.patch.object(Path, "rename", side_effect=OSError(errno.ENOTSUP, "Operation not supported")):
    results["no renaming"] = try_training("bucket")
results["missing data"] = try_training("run", **({"train": "absent.tsv"} if host else {}))
other_pairs = Path(settings["train"]).with_name("valid.tsv")
for name, change in {"data": {"train": other_pairs}, "settings": {"seed": 7, "learning_rate": 0.5}}.items():
    results[f"other {name}"] = try_training("disagreeing", **(change if host else {}))
# A preset's epochs are raised to 400 steps, and the same number is followed exactly if it is given.
results["other plan"] = try_training("planned", steps=None, **({"epochs": 1} if host else {}))
with mock.patch("transformer.training.setup.read_manifest", return_value=None) if host else contextlib.nullcontext():
    results["unseen data"] = try_training("unseen")
with mock.patch.object(loop, "validate", signal_in_validation):
    results["signal"] = try_training("validated", valid=other_pairs), checkpoints.saved_steps(scratch / "validated")
with mock.patch.object(TrainState, "fit", side_effect=ValueError("a bug")):
    results["bug"] = try_training("run")
reset = "UNKNOWN: Gloo all-reduce failed: [pair.cc:538] Read error [127.0.0.1]:10673: Connection reset by peer"
with mock.patch.object(TrainState, "fit", side_effect=ValueError(reset)):
    results["lost"] = try_training("run")
with mock.patch.object(TrainState, "step", side_effect=jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")):
    results["out of memory"] = try_training("run")
try_training("resumed", steps=2)
with mock.patch.object(arrays, "read_shards", read_on_the_main_host_only):
    results["lagging mount"] = try_training("resumed", steps=4)
results["checkpoints kept"] = checkpoints.saved_steps(scratch / "resumed")
try:
    check_same_backend(AcceleratorTrainingBackend(Hardware("gpu"), "bfloat16", fuses_attention=host == 0))
except transformer.TransformerError as error:
    results["other kernels"] = str(error)
with mock.patch.object(memory, "host_memory", return_value=2**20 if host else 2**40):
    results["one small host"] = try_training("run")

results["caches"] = {
    "each node's": keeps_cache(scratch / f"cache{host}"),
    "main host only": keeps_cache(None if host else scratch / "main_host"),
    "shared": keeps_cache(scratch / "cache"),
}
print(json.dumps(results))
