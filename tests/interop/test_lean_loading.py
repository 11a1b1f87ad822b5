"""Loading holds one copy of the weights in memory, and reads the exact ones again from their open files."""

import ctypes
import gc
import json
import os
import platform
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file, save_file

import transformer
from tests.support.hardware import REAL_FEATURES, REAL_INSTRUCTION_SETS
from tests.support.runs import SOURCES
from transformer import TransformerError
from transformer.decoding.resume import make_record
from transformer.interop import huggingface_export
from transformer.kernels.cpu.library import COMPILERS
from transformer.loading import read_model
from transformer.model.network import param_shapes

HUB_NAME, COMMIT = "made/here", "0" * 40


def assert_same(params, expected):
    jax.tree.map(lambda one, other: np.testing.assert_array_equal(one, other, strict=True), params, expected)


def hub_snapshot(cache):
    """Make the empty folder in which the hub's cache keeps the files of HUB_NAME."""
    repository = cache / "models--made--here"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    (folder := repository / "snapshots" / COMMIT).mkdir(parents=True)
    return folder


@pytest.fixture(scope="module")
def large(stored, tmp_path_factory):
    """Yield a hub cache with a model of 100 MB, the model's folder in it, and its parameters."""
    cache = tmp_path_factory.mktemp("cache")
    folder = hub_snapshot(cache)
    sizes = {"width": 512, "head_width": 256, "feed_forward": 768, "encoder_layers": 5, "decoder_layers": 5}
    config, random = replace(stored.config, **sizes), np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: random.random(leaf.shape, np.float32), param_shapes(config))
    huggingface_export.write(replace(stored, config=config, params=params), folder)
    yield cache, folder, params
    shutil.rmtree(cache)


@pytest.fixture
def cached(large, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(large[0]))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return large[1:]


def added_memory(work):
    """Return how far the work raises the peak of resident memory, including mapped pages."""

    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = resident("VmRSS")
    work()
    return resident("VmHWM") - before


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It reads Linux's figures, and trims glibc's heap.")
@pytest.mark.parametrize(
    ("native", "precision", "converted_fraction"),
    [(False, "float32", 1), (False, "bfloat16", 0.5), (True, "auto", 0.25)],
)
@pytest.mark.slow
def test_loading_makes_no_second_copy(cached, processor, monkeypatch, native, precision, converted_fraction):
    if native and not (REAL_INSTRUCTION_SETS and any(map(shutil.which, COMPILERS))):
        pytest.skip("Native kernels need AVX2 and a C++ compiler.")
    processor(*REAL_FEATURES if native else ())
    monkeypatch.setattr("transformer.engine.device_model.MAX_THREADS", 2)
    folder, _ = cached

    def begin_to_decode_a_file(name):
        model = transformer.load(name, precision=precision, devices=4)
        make_record({}, model, model.resolve_options({}))

    begin_to_decode_a_file(HUB_NAME)  # This warm-up keeps the compiler's memory out of the count.
    for name in (HUB_NAME, folder):
        fraction = (
            added_memory(lambda name=name: begin_to_decode_a_file(name)) / (folder / "model.safetensors").stat().st_size
        )
        assert fraction < converted_fraction + 0.4, name


def test_large_weights_are_read_again_exactly(cached):
    assert_same(transformer.load(HUB_NAME, precision="bfloat16", devices=2).params, cached[1])
    assert_same(read_model(HUB_NAME).params, cached[1])


@pytest.fixture(params=["folder", "hub cache"])
def saved(request, folder, tmp_path, monkeypatch):
    """Return the name by which a small model is loaded, and the path of its weight file."""
    if request.param == "folder":
        return folder, folder / "model.safetensors"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return HUB_NAME, shutil.copytree(folder, hub_snapshot(tmp_path / "cache"), dirs_exist_ok=True) / "model.safetensors"


@pytest.fixture
def auto_is_int8(monkeypatch):
    """In this case `score` reads the float32 weights again, as `params` and `save` do."""
    monkeypatch.setattr(
        "transformer.kernels.backend_selection.decoding_precision", lambda asked, *_: asked.replace("auto", "int8")
    )


def other_weights(path):
    return path.read_bytes()[:-1000] + bytes(1000)


def delete_folder(path):
    shutil.rmtree(path.parent)


def replace_by_rename(path):
    path.with_name("new").write_bytes(other_weights(path))
    path.with_name("new").replace(path)


def overwrite(path):
    """The file keeps its inode and its size."""
    before = path.stat()
    path.write_bytes(other_weights(path))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 10**9))  # Some clocks are coarse.


def truncate(path):
    path.write_bytes(b"")


@pytest.mark.parametrize("change", [delete_folder, replace_by_rename])
@pytest.mark.parametrize("precision", ["float32", "auto"])
def test_a_loaded_model_works_after_its_file_is_deleted_or_replaced(
    stored, saved, auto_is_int8, tmp_path, precision, change
):
    (name, path), lines = saved, SOURCES[:2]
    scores = transformer.load(name, precision="float32", devices=2).score(lines, lines)
    model = transformer.load(name, precision=precision, devices=2)
    translations = model.translate(lines, beam=1)
    change(path)
    assert model.precision == precision.replace("auto", "int8")
    assert model.translate(lines, beam=1) == translations
    assert model.score(lines, lines) == scores
    assert_same(model.params, stored.params)
    model.save(tmp_path / "saved")
    assert_same(read_model(tmp_path / "saved").params, stored.params)


@pytest.mark.parametrize("change", [overwrite, truncate])
def test_reading_an_overwritten_file_again_is_a_clear_error(saved, auto_is_int8, tmp_path, change):
    (name, path), lines = saved, SOURCES[:2]
    model = transformer.load(name, devices=2)
    translations = model.translate(lines, beam=1)
    change(path)
    for read_again in (lambda: model.params, lambda: model.save(tmp_path / "saved"), lambda: model.score(lines, lines)):
        with pytest.raises(TransformerError, match=f"^{re.escape(str(path))}: was overwritten.* Load the model again"):
            read_again()
    assert not (tmp_path / "saved").exists()
    assert model.translate(lines, beam=1) == translations


@pytest.mark.parametrize("change", [overwrite, truncate])
def test_a_model_that_holds_the_exact_weights_never_reads_its_file_again(stored, saved, tmp_path, change):
    name, path = saved
    model = transformer.load(name, precision="float32", devices=2)
    change(path)
    assert_same(model.params, stored.params)
    model.save(tmp_path / "saved")
    assert_same(read_model(tmp_path / "saved").params, stored.params)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_shards_in_16_bits_are_upcast_exactly(stored, folder, dtype):
    tensors = {name: tensor.astype(dtype) for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    shard_of = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        in_shard = {name: tensor for name, tensor in tensors.items() if shard_of[name] == shard}
        save_file(in_shard | {f"{shard}.position_ids": np.arange(3)}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    expected = jax.tree.map(lambda leaf: leaf.astype(dtype).astype(np.float32), stored.params)
    assert_same(read_model(folder).params, expected)
    assert_same(transformer.load(folder, precision="bfloat16", devices=2).params, expected)


def test_integer_weights_are_refused(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file(
        tensors | {"model.shared.weight": tensors["model.shared.weight"].astype(np.int8)}, folder / "model.safetensors"
    )
    with pytest.raises(TransformerError, match="holds weights as int8"):
        transformer.load(folder, devices=2)


@pytest.fixture
def as_pytorch(folder):
    """Writes the folder's weights as PyTorch does: tied, transposed in memory, and as parts of one storage."""
    import torch

    tensors = {name: torch.tensor(tensor) for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()

    def write(dtype, **options):
        state = torch.nn.Module().state_dict()
        state.update({name: tensor.to(getattr(torch, dtype)) for name, tensor in tensors.items()})
        state["lm_head.weight"] = state["model.encoder.embed_tokens.weight"] = state["model.shared.weight"]
        layer = "model.encoder.layers.0"
        state[f"{layer}.fc1.weight"] = torch.nn.Parameter(state[f"{layer}.fc1.weight"].T.contiguous().T)
        parts = [f"{layer}.self_attn.{part}_proj.weight" for part in "qkv"]
        state.update(zip(parts, torch.hstack([state[part] for part in parts]).chunk(3, dim=1), strict=True))
        torch.save(state | {"position_ids": torch.arange(4)}, folder / "pytorch_model.bin", **options)

    return write


@pytest.mark.peers
@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_pytorchs_files_are_read_without_it(stored, folder, as_pytorch, monkeypatch, dtype, zipped):
    as_pytorch(dtype, _use_new_zipfile_serialization=zipped)
    monkeypatch.setitem(sys.modules, "torch", None)
    model = transformer.load(folder, precision="bfloat16", devices=2)
    assert model.config == stored.config
    assert_same(model.params, jax.tree.map(lambda leaf: leaf.astype(jnp.dtype(dtype)).astype("f4"), stored.params))
    path = folder / "pytorch_model.bin"
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(TransformerError, match="is damaged"):
        read_model(folder)


@pytest.mark.peers
def test_a_file_that_is_not_plain_is_left_to_pytorch(stored, folder, as_pytorch, monkeypatch):
    as_pytorch("float32")
    monkeypatch.setattr("transformer.interop.weights.STORAGE_TYPES", {})
    assert_same(read_model(folder).params, stored.params)
