"""Variants of a recipe, compared on validation data at equal training time."""

import json
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

RECIPE = "recipe"
SPEED_STEPS, SPEED_LOG_EVERY = 80, 10


@dataclass(frozen=True)
class Flags:
    config: str
    """The recipe."""
    train: tuple[str, ...]
    valid: tuple[str, ...]
    steps: int
    """The recipe's steps. A design gets as many as it takes in the same time."""
    designs: tuple[str, ...]
    """Each design's flags for train.py, as in norm=rms,gated. The word "recipe" adds none."""
    out: Path = Path("runs/designs")
    """Finished runs in this folder are reused."""
    seeds: tuple[int, ...] = (0, 1)


def trained(flags: Flags, design: str, name: str, options: str) -> list[dict]:
    """Train a design, and return the lines of its log."""
    folder = flags.out / f"{design}_{name}"
    arguments = ["--config", flags.config, "--train", *flags.train, "--valid", *flags.valid, "--out", str(folder)]
    arguments += [f"--{each}" for each in design.split(",") if each != RECIPE] + options.split()
    subprocess.run([sys.executable, "-m", "transformer", "train", *arguments], check=True, stdout=sys.stderr)
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def speed(flags: Flags, design: str) -> float:
    options = f"--steps {SPEED_STEPS} --valid-every {SPEED_STEPS} --log-every {SPEED_LOG_EVERY}"
    log = trained(flags, design, "speed", options)
    return statistics.median(line["tokens_per_second"] for line in log if "tokens_per_second" in line)


def main(flags: Flags) -> None:
    speeds = {design: speed(flags, design) for design in dict.fromkeys([RECIPE, *flags.designs])}
    for design in flags.designs:
        steps = round(flags.steps * speeds[design] / speeds[RECIPE])
        for seed in flags.seeds:
            log = trained(flags, design, f"seed{seed}", f"--steps {steps} --seed {seed}")
            last = [line for line in log if "valid_loss" in line][-1]
            scores = f"validation loss {last['valid_loss']:.3f}, BLEU {last['valid_bleu']:.2f}"
            print(f"{design}, seed {seed}: {steps:,} steps, {scores}", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Flags, description=__doc__))
