"""Loading holds one copy of the weights, and still knows the exact ones, whatever becomes of their files."""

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
from transformer.interop import huggingface, weights
from transformer.kernels.cpu.library import COMPILERS
from transformer.loading import read_model
from transformer.model.network import param_shapes

HUB_NAME, COMMIT = "made/here", "0" * 40


def assert_same(params, expected):
    jax.tree.map(lambda one, other: np.testing.assert_array_equal(one, other, strict=True), params, expected)


@pytest.fixture(scope="module")
def large(stored, tmp_path_factory):
    """A hub's cache with a model of 100 MB, the model's folder there, and its weights."""
    cache = tmp_path_factory.mktemp("cache")
    repository = cache / "models--made--here"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    (folder := repository / "snapshots" / COMMIT).mkdir(parents=True)
    sizes = {"width": 512, "head_width": 256, "feed_forward": 768, "encoder_layers": 5, "decoder_layers": 5}
    config, random = replace(stored.config, **sizes), np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: random.random(leaf.shape, np.float32), param_shapes(config))
    huggingface.write(replace(stored, config=config, params=params), folder)
    yield cache, folder, params
    shutil.rmtree(cache)


@pytest.fixture
def cached(large, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(large[0]))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return large[1:]


def added_memory(work):
    """The most that is resident during the work, mapped pages included, beyond what was before it."""

    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    before = resident("VmRSS")
    work()
    return resident("VmHWM") - before


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It reads Linux's figures, and trims glibc's heap.")
@pytest.mark.parametrize(
    ("native", "precision", "prepared_share"), [(False, "float32", 1), (False, "bfloat16", 0.5), (True, "auto", 0.25)]
)
@pytest.mark.slow
def test_loading_makes_no_second_copy(cached, processor, monkeypatch, native, precision, prepared_share):
    if native and not (REAL_INSTRUCTION_SETS and any(map(shutil.which, COMPILERS))):
        pytest.skip("Native kernels need AVX2 and a C++ compiler.")
    processor(*REAL_FEATURES if native else ())
    monkeypatch.setattr("transformer.engine.model.MAX_THREADS", 2)
    folder, _ = cached

    def begin_to_decode_a_file(name):
        model = transformer.load(name, precision=precision, devices=4)
        make_record({}, model, model.resolve_options({}))

    begin_to_decode_a_file(HUB_NAME)  # What compiling takes isn't counted.
    for name in (HUB_NAME, folder):
        share = (
            added_memory(lambda name=name: begin_to_decode_a_file(name)) / (folder / "model.safetensors").stat().st_size
        )
        assert share < prepared_share + 0.4, name


def test_mapped_weights_are_exact_after_their_pages_were_given_back(cached):
    assert_same(transformer.load(HUB_NAME, precision="bfloat16", devices=2).params, cached[1])
    assert_same(read_model(HUB_NAME).params, cached[1])


def write_over(folder):
    """In place, and with a file of the same size."""
    path = folder / "model.safetensors"
    before = path.stat()
    path.write_bytes(path.read_bytes()[:-1000] + bytes(1000))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 10**9))  # Some clocks are coarse.


@pytest.mark.parametrize("change", [write_over, shutil.rmtree])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_loaded_model_outlives_its_folder(stored, folder, tmp_path, precision, change):
    model = transformer.load(folder, precision=precision, devices=2)
    change(folder)
    assert_same(model.params, stored.params)
    model.save(tmp_path / "saved")
    assert_same(read_model(tmp_path / "saved").params, stored.params)


def test_scores_come_from_the_exact_weights_after_the_file_is_written_over(folder, monkeypatch):
    expected = transformer.load(folder, precision="float32", devices=2).score(SOURCES[:2], SOURCES[:2])
    monkeypatch.setattr(
        "transformer.kernels.selection.decoding_precision", lambda asked, *_: asked.replace("auto", "int8")
    )
    model = transformer.load(folder, devices=2)
    write_over(folder)
    assert model.precision == "int8"
    assert model.score(SOURCES[:2], SOURCES[:2]) == expected


def test_with_no_room_for_a_copy_the_file_is_kept_in_memory(stored, folder, tmp_path, monkeypatch, capfd):
    (tmp_path / "file").touch()
    monkeypatch.setattr(weights, "_cache_folder", lambda: tmp_path / "file/cache")
    model = transformer.load(folder, precision="bfloat16", devices=2)
    write_over(folder)
    assert_same(model.params, stored.params)
    assert "kept in memory" in capfd.readouterr().err


def test_a_command_never_takes_other_weights_for_its_own(folder):
    model = load(folder, precision="bfloat16", devices=2)
    write_over(folder)
    with pytest.raises(TransformerError, match=r"model\.safetensors: was written over"):
        _ = model.params


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_shards_in_16_bits_are_widened_exactly(stored, folder, dtype):
    tensors = {name: tensor.astype(dtype) for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    shard_of = {name: f"part-{place % 3}.safetensors" for place, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        held = {name: tensor for name, tensor in tensors.items() if shard_of[name] == shard}
        save_file(held | {f"{shard}.position_ids": np.arange(3)}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    expected = jax.tree.map(lambda leaf: leaf.astype(dtype).astype(np.float32), stored.params)
    assert_same(read_model(folder).params, expected)
    assert_same(transformer.load(folder, precision="bfloat16", devices=2).params, expected)


def test_weights_that_are_whole_numbers_are_refused(folder):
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

    def write(dtype, **how):
        state = torch.nn.Module().state_dict()
        state.update({name: tensor.to(getattr(torch, dtype)) for name, tensor in tensors.items()})
        state["lm_head.weight"] = state["model.encoder.embed_tokens.weight"] = state["model.shared.weight"]
        layer = "model.encoder.layers.0"
        state[f"{layer}.fc1.weight"] = torch.nn.Parameter(state[f"{layer}.fc1.weight"].T.contiguous().T)
        parts = [f"{layer}.self_attn.{part}_proj.weight" for part in "qkv"]
        state.update(zip(parts, torch.hstack([state[part] for part in parts]).chunk(3, dim=1), strict=True))
        torch.save(state | {"position_ids": torch.arange(4)}, folder / "pytorch_model.bin", **how)

    return write


@pytest.mark.peers
@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_pytorchs_files_are_read_without_it(stored, folder, as_pytorch, monkeypatch, dtype, zipped):
    as_pytorch(dtype, _use_new_zipfile_serialization=zipped)
    monkeypatch.setitem(sys.modules, "torch", None)
    model = transformer.load(folder, precision="bfloat16", devices=2)
    assert model.config == stored.config
    path = folder / "pytorch_model.bin"
    path.write_bytes(path.read_bytes()[:-40])
    assert_same(model.params, jax.tree.map(lambda leaf: leaf.astype(jnp.dtype(dtype)).astype("f4"), stored.params))
    with pytest.raises(TransformerError, match="is damaged"):
        read_model(folder)


@pytest.mark.peers
def test_a_file_that_is_not_plain_is_left_to_pytorch(stored, folder, as_pytorch, monkeypatch):
    as_pytorch("float32")
    monkeypatch.setattr("transformer.interop.weights.STORAGE_TYPES", {})
    assert_same(read_model(folder).params, stored.params)
