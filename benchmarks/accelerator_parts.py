"""The measurements of accelerator.py. Each runs in its own process and imports late, so a peer's holds no JAX."""

import os
import shutil
import tempfile
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness import CORES, spread, timed
from parts import Record

from transformer import tune_process
from transformer.data.store import write_store
from transformer.model.config import ModelConfig

if TYPE_CHECKING:
    from transformer.benchmark.workload import Workload
    from transformer.parallel.devices import Devices

Pairs = tuple[list[list[int]], list[list[int]]]
BEAMS = 1, 4
CHECK_TOKENS = 1024
LOSS_TOLERANCE, NORM_TOLERANCE = 0.01, 0.05
MAX_TEST_PROCESSES = 8
PROFILED_STEPS, KERNELS_LISTED = 3, 15


def compared_devices() -> "Devices":
    """The peers use one GPU, or all of a CPU's cores, and so do we."""
    from transformer.parallel.devices import local_devices

    tune_process()
    devices = local_devices()
    return devices if devices[0].platform == "cpu" else devices[:1]


def describe_devices(record: Record) -> None:
    import jax

    from transformer.kernels.backend_selection import training_precision
    from transformer.kernels.hardware import hardware_of

    device = compared_devices()[0]
    precision = training_precision("auto", hardware_of(device))
    record(platform=device.platform, device=device.device_kind, count=jax.local_device_count(), precision=precision)


def run_tests(record: Record, on_cpu: bool) -> None:
    import pytest

    outcomes: dict[str, str] = {}
    failures: dict[str, str] = {}

    class Recorder:
        def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
            outcomes.update(dict.fromkeys(ids, "unfinished") | outcomes)
            record(tests=outcomes)

        def pytest_runtest_logreport(self, report: Any) -> None:
            if report.failed:
                failures[report.nodeid] = report.longreprtext
            if report.when == "call" or not report.passed:
                outcomes[report.nodeid] = report.outcome
                record(tests=outcomes, failures=failures)

    os.chdir(Path(__file__).parents[1])
    if not on_cpu:  # As in `make test-gpu`. The processes share the cards, and check them against the CPU.
        os.environ |= {"TEST_PLATFORMS": "cuda,cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        os.environ |= {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "XLA_FLAGS": ""}
    processes = min(max(CORES // 2, 1), MAX_TEST_PROCESSES)
    arguments = ["-v", "--tb=short", f"-n{processes}", "--dist=worksteal", "-m", "gpu", "tests/gpu"]
    if status := pytest.main(arguments, [Recorder()]):
        raise RuntimeError(f"pytest ended with status {int(status)}.")


def check_bfloat16(record: Record, workload: "Workload") -> None:
    from transformer.benchmark.timing import time_training

    shallow, devices = replace(workload.model, encoder_layers=1, decoder_layers=1), compared_devices()
    exact, half = (
        time_training(replace(workload, model=shallow, batch_tokens=CHECK_TOKENS, precision=each), devices, 1)
        for each in ("float32", "bfloat16")
    )
    loss, norm = (abs(getattr(half, name) / getattr(exact, name) - 1) for name in ("first_loss", "first_gradient_norm"))
    record(loss_error=loss, gradient_norm_error=norm)
    if not (loss < LOSS_TOLERANCE and norm < NORM_TOLERANCE):
        raise ArithmeticError("bfloat16 is too far from float32 on this hardware.")


def our_training(record: Record, workload: "Workload", steps: int) -> None:
    from transformer.benchmark.timing import time_training

    found = asdict(time_training(workload, compared_devices(), steps))
    record(**found.pop("step") | found.pop("speed") | found)


def pytorch_training(
    record: Record, config: ModelConfig, pairs: Pairs, tokens: int, steps: int, mode: dict[str, bool]
) -> None:
    import torch_training

    if mode["compiled"] and torch_training.DEVICE == "cpu":
        raise RuntimeError("This build of PyTorch sees no GPU.")
    with tempfile.TemporaryDirectory() as scratch:
        write_store(Path(scratch), [pairs], config.vocab_size)
        record(**mode, **torch_training.train(config, Path(scratch), tokens, steps, **mode))


def our_decoding(record: Record, workload: "Workload", count: int) -> None:
    from transformer.benchmark.decoding import RandomTokens, timed_passes
    from transformer.benchmark.results import Spread

    job = RandomTokens(workload, compared_devices(), count)
    for beam in (1, 4):
        speeds = [each.tokens / each.seconds for each in timed_passes(job, beam, None)]
        record(**{f"beam_{beam}": asdict(Spread.of(speeds))})


def transformers_decoding(record: Record, config: ModelConfig, sides: Pairs, on_cpu: bool) -> None:
    """The peer gets sentences sorted by length, and the best of its batch sizes."""
    import torch
    from transformers import MarianConfig, MarianMTModel

    from transformer.interop.families.fairseq import write_marian

    tune_process()
    ids = {"pad_token_id": config.pad_id, "eos_token_id": config.end_id, "decoder_start_token_id": config.start_id}
    model = MarianMTModel(MarianConfig(**write_marian(config), **ids)).eval()
    model = model if on_cpu else model.to("cuda", torch.bfloat16)
    pairs, tokens = sorted(zip(*sides, strict=True), key=lambda pair: len(pair[1])), sum(map(len, sides[1]))

    def decode(beam: int, size: int) -> None:
        for start in range(0, len(pairs), size):
            sources, targets = zip(*pairs[start : start + size], strict=True)
            inputs = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sources)), True).to(model.device)
            lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), len(targets[-1]))
            model.generate(inputs, attention_mask=inputs != 0, num_beams=beam, **lengths).cpu()

    def speed(beam: int, size: int) -> float:
        """The first pass also warms up."""
        return tokens / min(timed(lambda: decode(beam, size))[0] for _ in range(2))

    for beam in BEAMS:
        best = max(speed(beam, size) for size in ([32] if on_cpu else [256, 1024]))
        record(**{f"beam_{beam}": spread([best])})


def profile(record: Record, workload: "Workload", folder: Path, archive: bool) -> None:
    """Trace a few training steps into `folder`, or into an archive of that name. Record the slowest kernels."""
    import jax

    from transformer.benchmark.timing import time_training

    with tempfile.TemporaryDirectory() as scratch:
        traces = Path(scratch) if archive else folder
        time_training(workload, compared_devices(), PROFILED_STEPS, traces)
        record(trace=shutil.make_archive(str(folder), "zip", traces) if archive else str(folder))
        planes = list(jax.profiler.ProfileData.from_file(str(max(traces.rglob("*.xplane.pb")))).planes)
    nanoseconds: Counter[str] = Counter()
    # A CPU has no plane of its own. Its kernels are among the host's events.
    for plane in [plane for plane in planes if plane.name.startswith("/device:")] or planes:
        for event in (event for line in plane.lines for event in line.events):
            if "hlo_module" in dict(event.stats):
                nanoseconds[event.name.rstrip("._0123456789")] += event.duration_ns
    record(kernels={name: time / nanoseconds.total() for name, time in nanoseconds.most_common(KERNELS_LISTED)})
