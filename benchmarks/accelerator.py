"""Checks bfloat16, then times training and decoding, with seeded weights and no downloads."""

# argparse rather than tyro, so that this runs on a machine that has only the numerical libraries.
import argparse
import importlib.util
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from harness import shown, spread, timed, write_results
from workers import in_own_process

sys.path.insert(0, str(Path(__file__).parents[1]))  # Also where the package isn't installed.

from transformer.data.store import write_store
from transformer.model.config import ModelConfig

BASE = ModelConfig()
BIG = replace(BASE, width=1024, feed_forward=4096, heads=16, dropout=0.3)
SMALL = ModelConfig(1000, width=64, feed_forward=128, heads=2, head_width=32, encoder_layers=1, decoder_layers=1)
CHECK_TOKENS = 1024
LOSS_TOLERANCE, NORM_TOLERANCE = 0.01, 0.05


def seeded_pairs(config: ModelConfig, count: int) -> tuple[list[list[int]], list[list[int]]]:
    """Lengths like WMT's in pieces: a mean of about 28, a long tail, and targets near their sources."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(3.2, 0.5, count)
    sides = (np.clip(side, 3, 100).astype(int) for side in (lengths, lengths * random.normal(1.03, 0.12, count)))
    sources, targets = (
        [[*random.integers(3, config.vocab_size, length - 1).tolist(), config.end_id] for length in side]
        for side in sides
    )
    return sources, targets


def own_model(name: str) -> dict[str, Any]:
    from transformer.loading import read_model

    return {"config": read_model(name).config}


def our_decoding(config: ModelConfig, count: int) -> dict[str, Any]:
    """Seeded weights never choose to stop, so each output is held to its seeded length."""
    from transformer import tune_process
    from transformer.decoding.engine.queue import Engine
    from transformer.decoding.options import DecodeOptions
    from transformer.decoding.search.settings import Sentence, SpecialTokens
    from transformer.devices import local_devices
    from transformer.inference.placed import PlacedModel
    from transformer.model.network import initial_params

    tune_process()
    devices = local_devices()
    model = PlacedModel(config, initial_params(config, 0), "auto", devices)
    engine = Engine(model, SpecialTokens(config.start_id, config.end_id, banned=(config.end_id,)))
    sentences = [Sentence(source, len(target)) for source, target in zip(*seeded_pairs(config, count), strict=True)]

    def speed(beam: int) -> float:
        seconds, found = timed(lambda: list(engine.run(sentences, DecodeOptions(beam=beam))))
        return sum(len(best.ids) for (best,) in found) / seconds

    return {f"beam {beam}": spread([speed(beam) for _ in range(3)][1:]) for beam in (1, 4)}


def transformers_decoding(config: ModelConfig, count: int) -> dict[str, Any]:
    import torch
    from transformers import MarianConfig, MarianMTModel

    from transformer import tune_process
    from transformer.interop.families.marian import write_config

    tune_process()
    ids = {"pad_token_id": config.pad_id, "eos_token_id": config.end_id, "decoder_start_token_id": config.start_id}
    model = MarianMTModel(MarianConfig(**write_config(config), **ids)).eval()
    model = model.to("cuda", torch.bfloat16) if torch.cuda.is_available() else model
    pairs = sorted(zip(*seeded_pairs(config, count), strict=True), key=lambda pair: len(pair[1]))
    size = 256 if torch.cuda.is_available() else 32

    def decode(beam: int) -> None:
        for start in range(0, count, size):
            sources, targets = zip(*pairs[start : start + size], strict=True)
            inputs = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sources)), True).to(model.device)
            lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), len(targets[-1]))
            model.generate(inputs, attention_mask=inputs != 0, num_beams=beam, **lengths).cpu()

    tokens = sum(len(target) for _, target in pairs)
    return {
        f"beam {beam}": spread([tokens / timed(lambda b=beam: decode(b))[0] for _ in range(2)][1:]) for beam in (1, 4)
    }


def check_bfloat16(config: ModelConfig, data: Path) -> dict[str, float]:
    exact, half = (
        in_own_process("our_training.train", config, data, CHECK_TOKENS, 0, each) for each in ("float32", "bfloat16")
    )
    errors = {name: abs(half[name] / exact[name] - 1) for name in ("first_loss", "first_gradient_norm")}
    print("bfloat16 against float32: loss differs by {:.3%}, gradient norm by {:.3%}".format(*errors.values()))
    if not (errors["first_loss"] < LOSS_TOLERANCE and errors["first_gradient_norm"] < NORM_TOLERANCE):
        sys.exit("bfloat16 is too far from float32 on this hardware.")
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a small model and batch, for a CPU")
    parser.add_argument("--model", help="time this model's architecture instead of base and big")
    parser.add_argument("--tokens", type=int, help="target tokens in a step (default: 25,000)")
    parser.add_argument("--profile", type=Path, help="write a JAX profiler trace of our training steps here")
    parser.add_argument("--no-peers", action="store_true", help="leave out PyTorch and transformers")
    parser.add_argument("--json", type=Path, help="write the results here")
    flags = parser.parse_args()

    models = {"small": SMALL} if flags.small else {"base": BASE, "big": BIG}
    if flags.model:
        models = {flags.model: in_own_process("accelerator.own_model", flags.model)["config"]}
    tokens, steps, sentences = (flags.tokens or 1024, 3, 64) if flags.small else (flags.tokens or 25_000, 10, 2048)
    peers = {name for name in ("torch", "transformers") if importlib.util.find_spec(name) and not flags.no_peers}
    results = in_own_process("our_training.product_peak")
    print(
        f"{results['devices']} × {results['device']}; peak",
        {k: f"{v / 1e12:.3g} TFLOP/s" for k, v in results["flops"].items()},
    )

    for index, (name, config) in enumerate(models.items()):
        found = results[name] = {}
        with tempfile.TemporaryDirectory() as scratch:
            data = Path(scratch)
            write_store(data, [seeded_pairs(config, tokens)], config.vocab_size)
            if index == 0:
                results["bfloat16_errors"] = check_bfloat16(replace(config, encoder_layers=1, decoder_layers=1), data)
            ours = found["training"] = in_own_process(
                "our_training.train", config, data, tokens, steps, profile=flags.profile
            )
            ours["share_of_peak"] = ours["model_flops_per_second"] / results["flops"][ours["precision"]]
            print(f"{name} training: {shown(ours['tokens_per_second'])} tokens/s, {ours['share_of_peak']:.0%} of peak")
            if "torch" in peers:
                # Compiling takes minutes, so only the first model on an accelerator has it.
                mode = {"autocast": ours["precision"] == "bfloat16", "compiled": index == 0 and not results["on_cpu"]}
                peer = found["pytorch"] = mode | in_own_process(
                    "torch_training.train", config, data, tokens, steps, **mode
                )
                print(f"{name} training, PyTorch on one device, {mode}: {shown(peer['tokens_per_second'])} tokens/s")
        decoders = ["our_decoding", *(["transformers_decoding"] if len(peers) == 2 else [])] if index == 0 else []
        for decoder in decoders:
            speeds = found[decoder] = in_own_process(f"accelerator.{decoder}", config, sentences)
            print(name, decoder, *(f"beam {beam}: {shown(speeds[f'beam {beam}'])} tokens/s." for beam in (1, 4)))
        write_results(flags.json, results)


if __name__ == "__main__":
    main()
