import contextlib
import gc
import importlib.metadata
import io
import os
import signal

from tests.support.clouds import keep_clients_local

keep_clients_local()
# Before JAX starts. Child processes inherit these, and so share compiled programs with the tests.
os.environ["JAX_PLATFORMS"] = os.environ.get("TEST_PLATFORMS", "cpu")
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
# The tests' programs are small and many, so compiling takes longer than running. Later XLAs may lack the flag.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
if importlib.metadata.version("jaxlib").startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import pytest
from filelock import FileLock
from hypothesis import settings

import transformer
from tests.support.runs import SMALL, write_corpus
from transformer.kernels import backend_selection, hardware
from transformer.parallel import devices

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
devices.configure()
gc.set_threshold(100_000)  # Tracing makes many objects, and few cycles.
# No result may depend on the processor at hand. Child processes are given their precision.
hardware.cpu_features = frozenset
with contextlib.redirect_stderr(io.StringIO()):  # It is said once, and no test should be the one to hear it.
    backend_selection.warn_no_native_kernels(backend_selection.OTHER_PROCESSOR)
# A shell ignores SIGINT for background jobs, and nohup ignores SIGHUP. Our children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A folder that all the test processes see."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session")
def run_folder(shared):
    """A small run that has learnt most of the synthetic grammar. Tests must leave it as it is."""
    folder = shared / "run"
    with FileLock(shared / "run.lock"):
        if not folder.exists():
            data = write_corpus(shared, 4000)
            recipe = {"steps": 240, "valid_every": 80, "optimizer": "muon", "batch_tokens": 1000, "dropout": 0}
            # This run is long enough to gain from optimised code.
            before = jax.config.values["jax_disable_most_optimizations"]
            jax.config.update("jax_disable_most_optimizations", False)
            transformer.train(SMALL | data | recipe | {"out": folder})
            jax.config.update("jax_disable_most_optimizations", before)
    return folder


@pytest.fixture(scope="session")
def model(run_folder):
    return transformer.load(run_folder, precision="float32", devices=2)


@pytest.fixture(scope="session")
def emulator():
    from tests.support.bucket import Bucket

    return Bucket()


@pytest.fixture
def bucket(emulator):
    """The emulated bucket gs://bucket, with no objects."""
    emulator.wipe(keep_buckets=True)
    yield emulator
    emulator.intercept = None


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    """Drawing them takes longer than the steps of most tests' runs. Runs that a module shares still have them."""
    monkeypatch.setattr("transformer.training.logging.MetricsLogger.draw", lambda _: None)


@pytest.fixture(autouse=True)
def no_waiting_for_damage_to_pass(monkeypatch):
    monkeypatch.setattr("transformer.storage.checkpoints.SECONDS_BEFORE_RETRY", 0)


@pytest.fixture
def processor(monkeypatch):
    """Names the features that the CPU is taken to have. Until then it has none beyond AVX2."""
    return lambda *features: monkeypatch.setattr(hardware, "cpu_features", lambda: frozenset(features))


@pytest.fixture
def cli(capfd):
    """Runs a command in this process, and gives its status, stdout and stderr."""
    from transformer.cli.main import main

    def run(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capfd.readouterr()

    return run
