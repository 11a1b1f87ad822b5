"""Tries the native kernels against the plain definitions, once on each kind of processor."""

import contextlib
import functools
import zlib

import jax
import numpy as np

from transformer.errors import first_line
from transformer.kernels import hardware
from transformer.kernels.cpu import attention
from transformer.kernels.cpu.forms import NativeKernels
from transformer.kernels.cpu.library import Library, Unavailable, cache_folder, loaded
from transformer.kernels.pages import PagedMask
from transformer.kernels.prediction import NO_TOKEN
from transformer.model.attention import dot_product_attention
from transformer.model.masks import Mask
from transformer.terminal import note

# Several times the rounding error, and far below that of a product that overflows.
LARGEST_ERROR = {"float32": 1e-4, "int8": 0.05}


@functools.cache
def working_library(instructions: str) -> Library | None:
    """None, after one note, if the kernels can't be built or give wrong results."""
    try:
        processor = zlib.crc32(" ".join(sorted(hardware.cpu_features())).encode())
        passed = cache_folder() / f"{loaded(instructions).name}.{processor:08x}.checked"
        if not passed.exists():
            _check(Library(instructions, threads=2))
            with contextlib.suppress(OSError):
                passed.touch()
    except Unavailable as reason:
        note(
            f"Going on without the native kernels ({reason}). With them, which takes g++ or clang++, decoding is "
            "two or more times as fast. TRANSFORMER_KERNELS=off hides this note."
        )
        return None
    return Library(instructions)


def _check(library: Library) -> None:
    for precision, largest in LARGEST_ERROR.items():
        try:
            pairs = jax.device_get(
                _found_and_expected(NativeKernels(hardware.Hardware("cpu"), precision, library, True))
            )
        except jax.errors.JaxRuntimeError as error:
            raise Unavailable(f"they fail their check: {first_line(error)}") from error
        for name, (found, expected) in pairs.items():
            if not np.linalg.norm(found - expected) < largest * np.linalg.norm(expected):
                raise Unavailable(f"their {name} fails its check in {precision}")


def _found_and_expected(kernels: NativeKernels) -> dict[str, tuple]:
    random = np.random.default_rng(0)
    x, kernel = random.standard_normal((13, 72), np.float32), random.standard_normal((300, 72), np.float32)
    heads = random.standard_normal((3, 1, 11, 2, 16), np.float32)
    packed, table, nothing = kernels.converted(kernel), kernels.converted_output(kernel), np.full((13, 1), NO_TOKEN)
    sparse, mask = np.maximum(x - 2, 0), Mask(np.ones((1, 1, 11, 11), bool))

    def run() -> dict[str, tuple]:
        best = kernels.prediction(x, table, None).candidates(3, nothing, nothing)
        empty, first = attention.empty_pages(kernels.attention_dtype, *heads[0].shape), np.zeros(1, np.int32)
        pages = [attention.store(kernels.library, empty, first, each) for each in heads[1:]]
        paged_mask, live = PagedMask(first, mask.visible[0]), np.ones((1, 11), bool)
        attended = dot_product_attention(*heads, mask)[0]
        return {
            "product": (kernels.product(x, packed), x @ kernel.T),
            "sparse product": (kernels.product(sparse, packed), sparse @ kernel.T),
            "output layer": (best.logits[:, :3], -np.sort(-x @ kernel.T)[:, :3]),
            "normaliser": (best.normaliser, np.logaddexp.reduce(x @ kernel.T, axis=1)),
            "attention": (kernels.attention()(*heads, mask, True)[0], attended),
            "cache": (
                attention.paged_attention(kernels.library, live, heads[0], *pages, paged_mask, True)[0],
                attended,
            ),
        }

    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        return jax.jit(run)()
