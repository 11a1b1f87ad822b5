"""Training speed beside PyTorch, on Multi30k's real lengths."""

import contextlib
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, Literal

import tyro
from harness import in_turn, ratios, shown, spread, write_results
from workers import Worker, in_own_process

from transformer.cleaning.filters import CorpusCleaner
from transformer.data.corpus import Corpus
from transformer.data.prepare import PairEncoder, Selection, tokenize_corpora
from transformer.errors import TransformerError
from transformer.model.config import ModelConfig
from transformer.tokenizers.bpe import train_bpe

MODELS = {
    "tiny": ModelConfig(
        8000,
        width=128,
        feed_forward=256,
        heads=4,
        head_width=32,
        encoder_layers=4,
        decoder_layers=4,
        norm_position="pre",
    ),
    "base": ModelConfig(32_000),
}
STEPS_IN_A_PASS = {"tiny": 5, "base": 1}
# PyTorch keeps its fused Adam beside tiny's own optimizer, since Muon's steps are slower.
OPTIMIZERS = {"tiny": {"ours": "adam", "ours muon": "muon"}, "base": {"ours": "adam"}}


def find_corpus(folder: Path) -> Corpus:
    for suffix in (".gz", ""):
        paths = [folder / f"train.{language}{suffix}" for language in ("en", "de")]
        if all(path.exists() for path in paths):
            return Corpus(tuple(map(str, paths)))
    raise TransformerError(f"{folder}: has no train.en and train.de, plain or gzipped.")


def peer_modes(precision: str, compiled: bool) -> dict[str, dict[str, bool]]:
    speedup = 0 if precision == "float32" else in_own_process("torch_training.bfloat16_speedup")["speedup"]
    modes = {"pytorch float32": {"autocast": False, "compiled": False}}
    # Where it is emulated, a bfloat16 step takes many minutes and can't be the best.
    if speedup > 0.5:
        modes["pytorch bfloat16"] = {"autocast": True, "compiled": False}
    elif precision != "float32":
        print(f"PyTorch's bfloat16 is left out: its matrix product has {speedup:.2f} times float32's speed here.")
    if compiled:
        modes["pytorch compiled"] = {"autocast": speedup > 1, "compiled": True}
    return modes


def tokenise(corpus: Corpus, vocab_size: int, folder: Path) -> None:
    selection = Selection((corpus,), CorpusCleaner({}, (), None, None))
    tokenizer = train_bpe([text for pair in selection.pairs() for text in pair], vocab_size)
    tokenize_corpora(selection, [PairEncoder(tokenizer, str, "", 256)], [], folder)


def compare(size: str, ours: dict[str, Worker], peers: dict[str, Worker], rounds: int, peak: dict) -> dict[str, Any]:
    workers = ours | peers
    passes = in_turn({name: partial(worker.call, "timed_pass") for name, worker in workers.items()}, rounds)
    speeds = {name: [each["tokens_per_second"] for each in passes[name]] for name in workers}
    found = {name: worker.call("description") for name, worker in workers.items()}
    best_peer = max(peers, key=lambda name: statistics.median(speeds[name]))
    flops_per_token = passes["ours"][0]["flops_per_second"] / speeds["ours"][0]
    for name, result in found.items():
        speed = result["tokens_per_second"] = spread(speeds[name])
        result["share_of_peak"] = speed["median"] * flops_per_token / peak[found["ours"]["precision"]]
        result["peak_memory_mb"] = workers[name].peak_memory_mb()
        print(
            f"{size:5} {name:17} {shown(speed):>22} target tokens/s, {result['share_of_peak']:.0%} of peak, "
            f"first step {result['first_step_seconds']:.0f} s, {result['peak_memory_mb'] or 0:,.0f} MB"
        )
    for name in ours:
        found[name]["speedup"] = ratios(speeds[name], speeds[best_peer])
        setting = "{precision}, {kernels}".format(**found[name])
        print(f"{size:5} {name} ({setting}): {shown(found[name]['speedup'], 2)} times {best_peer}")
    return found


def main(
    data: Path,
    json: Path | None = None,
    sizes: tuple[Literal["tiny", "base"], ...] = ("tiny", "base"),
    tokens: int = 4096,
    compiled: bool = True,
    precision: Literal["auto", "float32"] = "auto",
    repeats: int = 3,
    steps: int | None = None,
) -> None:
    """Args:
    data: Multi30k's folder, with train.en and train.de, plain or gzipped.
    json: Where to write the results.
    sizes: The models to time.
    tokens: Real target tokens in a step.
    compiled: Also try torch.compile, which takes minutes.
    precision: float32 keeps bfloat16 from both sides, as on a processor that lacks it.
    repeats: Rounds, in each of which every side takes one pass.
    steps: Steps in a pass. By default 5 for tiny, and 1 for base.
    """
    corpus, modes = find_corpus(data), peer_modes(precision, compiled)
    peak = in_own_process("our_training.matmul_peak")["flops"]
    results: dict[str, Any] = {"peak_flops": peak, "speedup": {}}
    for size in sizes:
        with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
            tokenise(corpus, MODELS[size].vocab_size, Path(scratch))
            work = MODELS[size], Path(scratch), tokens, steps or STEPS_IN_A_PASS[size], repeats
            ours = {
                name: stack.enter_context(Worker("our_training.Trainer", *work, precision, optimizer))
                for name, optimizer in OPTIMIZERS[size].items()
            }
            peers = {
                name: stack.enter_context(Worker("torch_training.Trainer", *work, **mode))
                for name, mode in modes.items()
            }
            results[size] = compare(size, ours, peers, repeats, peak)
        results["speedup"][size] = results[size]["ours"]["speedup"]["median"]
        write_results(json, results)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
