"""Training speed beside PyTorch, on Multi30k's real lengths."""

import tempfile
from pathlib import Path
from typing import Any, Literal

import tyro
from harness import in_own_process, shown, write_results

from transformer.data.corpus import Corpus
from transformer.data.readers import READING_RULES
from transformer.data.selection import Selection
from transformer.data.tokenising import PairEncoder, tokenise_corpora
from transformer.errors import TransformerError
from transformer.model.config import ModelConfig
from transformer.text.bpe import train_bpe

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
STEPS = {"tiny": 15, "base": 3}


def find_corpus(folder: Path) -> Corpus:
    for suffix in (".gz", ""):
        paths = [folder / f"train.{language}{suffix}" for language in ("en", "de")]
        if all(path.exists() for path in paths):
            return Corpus(tuple(map(str, paths)))
    raise TransformerError(f"{folder}: has no train.en and train.de, plain or gzipped.")


def peer_modes(compiled: bool) -> dict[str, dict[str, bool]]:
    speedup = in_own_process("torch_training.bfloat16_speedup")["speedup"]
    modes = {"float32": {"autocast": False, "compiled": False}}
    # Where it is emulated, a bfloat16 step takes many minutes and can't be the best.
    if speedup > 0.5:
        modes["bfloat16"] = {"autocast": True, "compiled": False}
    else:
        print(f"PyTorch's bfloat16 is left out: its matrix product has {speedup:.2f} times float32's speed here.")
    if compiled:
        modes["compiled"] = {"autocast": speedup > 1, "compiled": True}
    return modes


def main(
    data: Path,
    json: Path | None = None,
    sizes: tuple[Literal["tiny", "base"], ...] = ("tiny", "base"),
    tokens: int = 4096,
    compiled: bool = True,
) -> None:
    """Args:
    data: Multi30k's folder, with train.en and train.de, plain or gzipped.
    json: Where to write the results.
    sizes: The models to time.
    tokens: Real target tokens in a step.
    compiled: Also try torch.compile, which takes minutes.
    """
    corpus, peak, modes = find_corpus(data), in_own_process("our_training.product_peak"), peer_modes(compiled)
    results: dict[str, Any] = {"peak_flops": peak["flops"], "speedup": {}}
    for size in sizes:
        model = MODELS[size]
        with tempfile.TemporaryDirectory() as scratch:
            selection = Selection((corpus,), READING_RULES)
            tokenizer = train_bpe([text for pair in selection.pairs() for text in pair], model.vocab_size)
            tokenise_corpora(selection, PairEncoder(tokenizer, str, "", 256), [], Path(scratch))
            work = model, Path(scratch), tokens, STEPS[size]
            found = {"ours": in_own_process("our_training.train", *work)}
            found |= {f"pytorch {name}": in_own_process("torch_training.train", *work, **modes[name]) for name in modes}
        speeds = {name: result["tokens_per_second"]["median"] for name, result in found.items()}
        flops_per_token = found["ours"]["model_flops_per_second"] / speeds["ours"]
        for name, result in found.items():
            result["share_of_peak"] = speeds[name] * flops_per_token / peak["flops"][found["ours"]["precision"]]
            print(
                f"{size:5} {name:17} {shown(result['tokens_per_second']):>22} target tokens/s, "
                f"{result['share_of_peak']:.0%} of peak, first step {result['first_step_seconds']:.0f} s, "
                f"{result['peak_memory_mb'] or 0:,.0f} MB"
            )
        results[size] = found
        results["speedup"][size] = speeds.pop("ours") / max(speeds.values())
        print(f"{size:5} speedup {results['speedup'][size]:.2f}")
        write_results(json, results)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
