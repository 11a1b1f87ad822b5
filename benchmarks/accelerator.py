"""Checks bfloat16, then times what `transformer benchmark` does, beside PyTorch and transformers."""

# argparse rather than tyro, so that this runs on a machine that has only the numerical libraries.
# Each measurement has a process of its own and imports late, so that the peers' processes hold no JAX.
import argparse
import importlib.util
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness import shown, spread, timed, write_results
from workers import in_own_process

sys.path.insert(0, str(Path(__file__).parents[1]))  # Also where the package isn't installed.

from transformer import tune_process
from transformer.data.store import write_store
from transformer.model.config import ModelConfig

if TYPE_CHECKING:
    from transformer.benchmark.workload import Workload

SMALL = ModelConfig(1000, width=64, feed_forward=128, heads=2, head_width=32, encoder_layers=1, decoder_layers=1)
CHECK_TOKENS = 1024
LOSS_TOLERANCE, NORM_TOLERANCE = 0.01, 0.05


def own_model(name: str, tokens: int) -> dict[str, Any]:
    from transformer.benchmark.workload import model_workload

    tune_process()
    return {"workload": replace(model_workload(name, tokens), optimizer="adam")}  # As PyTorch has.


def our_training(workload: "Workload", steps: int, profile: Path | None = None) -> dict[str, Any]:
    from transformer.benchmark.timing import time_training
    from transformer.parallel.devices import local_devices

    tune_process()
    devices = local_devices()
    found = asdict(time_training(workload, devices, steps, profile))
    return found.pop("step") | found.pop("speed") | found | {"on_cpu": devices[0].platform == "cpu"}


def our_decoding(workload: "Workload", count: int) -> dict[str, Any]:
    from transformer.benchmark.timing import time_decoding
    from transformer.parallel.devices import local_devices

    tune_process()
    speeds = time_decoding(workload, local_devices(), count)
    return {f"beam {beam}": asdict(speed.tokens_per_second) for beam, speed in speeds.items()}


def transformers_decoding(config: ModelConfig, sources: list[list[int]], targets: list[list[int]]) -> dict[str, Any]:
    import torch
    from transformers import MarianConfig, MarianMTModel

    from transformer.interop.families.fairseq import write_marian

    tune_process()
    ids = {"pad_token_id": config.pad_id, "eos_token_id": config.end_id, "decoder_start_token_id": config.start_id}
    model = MarianMTModel(MarianConfig(**write_marian(config), **ids)).eval()
    model = model.to("cuda", torch.bfloat16) if torch.cuda.is_available() else model
    pairs = sorted(zip(sources, targets, strict=True), key=lambda pair: len(pair[1]))
    size = 256 if torch.cuda.is_available() else 32

    def decode(beam: int) -> None:
        for start in range(0, len(pairs), size):
            sources, targets = zip(*pairs[start : start + size], strict=True)
            inputs = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sources)), True).to(model.device)
            lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), len(targets[-1]))
            model.generate(inputs, attention_mask=inputs != 0, num_beams=beam, **lengths).cpu()

    tokens = sum(map(len, targets))
    return {
        f"beam {beam}": spread([tokens / timed(lambda b=beam: decode(b))[0] for _ in range(2)][1:]) for beam in (1, 4)
    }


def check_bfloat16(workload: "Workload") -> dict[str, float]:
    shallow = replace(workload.model, encoder_layers=1, decoder_layers=1)
    workload = replace(workload, model=shallow, batch_tokens=CHECK_TOKENS)
    exact, half = (
        in_own_process("accelerator.our_training", replace(workload, precision=each), 1)
        for each in ("float32", "bfloat16")
    )
    errors = {name: abs(half[name] / exact[name] - 1) for name in ("first_loss", "first_gradient_norm")}
    print("bfloat16 against float32: loss differs by {:.3%}, gradient norm by {:.3%}".format(*errors.values()))
    if not (errors["first_loss"] < LOSS_TOLERANCE and errors["first_gradient_norm"] < NORM_TOLERANCE):
        sys.exit("bfloat16 is too far from float32 on this hardware.")
    return errors


def compare_training(
    workload: "Workload", steps: int, profile: Path | None, with_peer: bool, may_compile: bool
) -> dict[str, Any]:
    from transformer.benchmark.workload import training_pairs

    ours = in_own_process("accelerator.our_training", workload, steps, profile)
    print(
        f"{workload.name} training on {ours['devices']} × {ours['device']}: {shown(ours['tokens_per_second'])} "
        f"tokens/s, {ours['share_of_peak']:.0%} of {ours['peak_flops'] / 1e12:.3g} TFLOP/s in {ours['precision']}"
    )
    if not with_peer:
        return {"training": ours}
    mode = {"autocast": ours["precision"] == "bfloat16", "compiled": may_compile and not ours["on_cpu"]}
    with tempfile.TemporaryDirectory() as scratch:
        write_store(Path(scratch), [training_pairs(workload)], workload.model.vocab_size)
        work = workload.model, Path(scratch), workload.batch_tokens, steps
        peer = mode | in_own_process("torch_training.train", *work, **mode)
    print(f"{workload.name} training, PyTorch on one device, {mode}: {shown(peer['tokens_per_second'])} tokens/s")
    return {"training": ours, "pytorch": peer}


def compare_decoding(workload: "Workload", count: int, with_peer: bool) -> dict[str, Any]:
    from transformer.benchmark.workload import synthetic_pairs

    found = {"our_decoding": in_own_process("accelerator.our_decoding", workload, count)}
    if with_peer:
        pairs = synthetic_pairs(workload.model, count)
        found["transformers_decoding"] = in_own_process("accelerator.transformers_decoding", workload.model, *pairs)
    for decoder, speeds in found.items():
        print(workload.name, decoder, *(f"beam {beam}: {shown(speeds[f'beam {beam}'])} tokens/s." for beam in (1, 4)))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a small model and batch, for a CPU")
    parser.add_argument("--model", help="time this model's architecture instead of base and big")
    parser.add_argument("--tokens", type=int, help="target tokens in a step (default: 25,000)")
    parser.add_argument("--profile", type=Path, help="write a JAX profiler trace of our training steps here")
    parser.add_argument("--no-peers", action="store_true", help="leave out PyTorch and transformers")
    parser.add_argument("--json", type=Path, help="write the results here")
    flags = parser.parse_args()

    from transformer.benchmark.workload import Workload, preset_workload

    tokens, steps, sentences = (flags.tokens or 1024, 3, 64) if flags.small else (flags.tokens or 25_000, 10, 2048)
    if flags.model:
        workloads = [in_own_process("accelerator.own_model", flags.model, tokens)["workload"]]
    elif flags.small:
        workloads = [Workload("small", SMALL, tokens)]
    else:
        workloads = [preset_workload(preset, tokens) for preset in ("base", "big")]
    peers = {name for name in ("torch", "transformers") if importlib.util.find_spec(name) and not flags.no_peers}

    results: dict[str, Any] = {"bfloat16_errors": check_bfloat16(workloads[0])}
    for workload in workloads:
        is_first = workload is workloads[0]  # Compiling PyTorch's step takes minutes, so only the first model has it.
        found = results[workload.name] = compare_training(workload, steps, flags.profile, "torch" in peers, is_first)
        if is_first:
            results |= {fact: found["training"][fact] for fact in ("device", "devices", "on_cpu")}
            found |= compare_decoding(workload, sentences, with_peer=len(peers) == 2)
        write_results(flags.json, results)


if __name__ == "__main__":
    main()
