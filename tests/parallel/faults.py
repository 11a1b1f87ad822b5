"""One of two Slurm tasks. Since starting is slow, it meets all the faults in turn, and prints what came of each."""

import errno
import json
import os
import sys
from pathlib import Path
from unittest import mock

import jax

import transformer
from transformer.kernels.accelerator.training import AcceleratorTrainingBackend
from transformer.kernels.hardware import Hardware
from transformer.parallel import hosts
from transformer.storage import checkpoints
from transformer.training import state
from transformer.training.setup import check_same_backend
from transformer.training.state import TrainState

settings, scratch, host = json.loads(sys.argv[1]), Path(sys.argv[2]), int(os.environ["SLURM_PROCID"])


def outcome(out, **changes):
    try:
        return transformer.train(settings | {"out": scratch / out} | changes).step
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def keeps_cache(folder):
    jax.config.update("jax_enable_compilation_cache", True)
    jax.config.update("jax_compilation_cache_dir", folder and str(folder))
    hosts.drop_unshared_cache()
    jax.jit(lambda x: x * len(str(folder)))(1.0)
    hosts.from_all_hosts(None)  # The leader has now written the program, if it is going to.
    return [jax.config.values["jax_enable_compilation_cache"], bool(folder and any(folder.glob("*-cache")))]


def read_item_on_the_leader_only(*arguments, real=checkpoints.read_item):
    if host:
        raise checkpoints.DamagedCheckpoint(*arguments[:2], "it isn't there yet")
    return real(*arguments)


found = {}
with mock.patch.object(hosts.sharing, "SECONDS_TO_APPEAR", 0.2):
    found["unshared"] = outcome(f"disk{host}")
found["gpus"] = jax.config.values["jax_cuda_visible_devices"]
with mock.patch.object(Path, "rename", side_effect=OSError(errno.ENOTSUP, "Operation not supported")):
    found["no renaming"] = outcome("bucket")
found["missing data"] = outcome("run", **({"train": "absent.tsv"} if host else {}))
with mock.patch.object(TrainState, "fit", side_effect=ValueError("a bug")):
    found["bug"] = outcome("run")
reset = "UNKNOWN: Gloo all-reduce failed: [pair.cc:538] Read error [127.0.0.1]:10673: Connection reset by peer"
with mock.patch.object(TrainState, "fit", side_effect=ValueError(reset)):
    found["lost"] = outcome("run")
with mock.patch.object(TrainState, "step", side_effect=jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")):
    found["out of memory"] = outcome("run")
outcome("resumed", steps=2)
with mock.patch.object(checkpoints, "read_item", read_item_on_the_leader_only):
    found["lagging mount"] = outcome("resumed", steps=4)
found["checkpoints kept"] = checkpoints.saved_steps(scratch / "resumed")
try:
    check_same_backend(AcceleratorTrainingBackend(Hardware("gpu"), "bfloat16", fuses_attention=host == 0))
except transformer.TransformerError as error:
    found["other kernels"] = str(error)
with mock.patch.object(state, "host_memory", return_value=2**20 if host else 2**40):
    found["one small host"] = outcome("run")

found["caches"] = {
    "each node's": keeps_cache(scratch / f"cache{host}"),
    "only the leader's": keeps_cache(None if host else scratch / "leaders"),
    "shared": keeps_cache(scratch / "cache"),
}
print(json.dumps(found))
