"""`transformer train` and `transformer benchmark`."""

from collections.abc import Sequence
from dataclasses import Field, dataclass
from typing import Any

from transformer.benchmark.settings import BenchmarkSettings, DryRunSettings
from transformer.cli.flags import describe_default, format_value, parse
from transformer.errors import TransformerError
from transformer.training.config import PRESETS, TrainSettings, preset_values
from transformer.training.spec import SETTINGS, RunSpec


@dataclass(frozen=True, kw_only=True)
class TrainFlags(TrainSettings, DryRunSettings):
    """Train a Transformer from scratch, fine-tune one, or resume the run in --out.

    Flags override the --config file, which overrides the preset. A resumed run keeps the settings that you leave out,
    except those for devices, memory and hosts.
    """


def train(arguments: Sequence[str]) -> None:
    settings = parse(TrainFlags, "train", arguments, _default_by_preset)
    dry = DryRunSettings(**{name: settings.pop(name) for name in list(settings) if name not in SETTINGS})
    # Beside --config, an empty --exclude cancels the file's.
    if settings.get("exclude") == () and not settings.get("config"):
        raise TransformerError("--exclude takes one file or more.")
    spec = RunSpec.resolve(settings)
    if dry.dry_run:
        from transformer.benchmark.report import dry_run

        print(dry_run(spec, dry))
        return
    if spec.prepare_only:
        import jax

        jax.config.update("jax_platforms", "cpu")  # One worker of a TPU pod would wait for the others.
    from transformer.training.train import demo_report, run_training

    run, result = run_training(spec)
    if run.spec.is_demo and result.finished and not spec.coordinator:
        print(demo_report(result.folder))


def benchmark(arguments: Sequence[str]) -> None:
    settings = BenchmarkSettings(**parse(BenchmarkSettings, "benchmark", arguments))
    from transformer.benchmark import report

    print(report.benchmark(settings))


def _default_by_preset(field: Field[Any]) -> str:
    """As in "0.2 for tiny; 0.1 for demo, small, base, big, --init-from"."""
    cases = {preset: preset_values(preset) for preset in sorted(PRESETS, key="tiny".__ne__)}
    cases["--init-from"] = preset_values("tiny", fine_tuning=True)
    if not any(field.name in values for values in cases.values()):
        return describe_default(field)
    by_value: dict[Any, list[str]] = {}
    for case, values in cases.items():
        if (value := values.get(field.name, field.default)) is not None:
            by_value.setdefault(value, []).append(case)
    return "; ".join(f"{format_value(value)} for {', '.join(names)}" for value, names in by_value.items())
