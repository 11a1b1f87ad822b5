"""Finds the command, and turns errors into plain lines and exit statuses."""

import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from transformer import __version__
from transformer.errors import TransformerError, first_line, is_out_of_memory
from transformer.process import tune_process
from transformer.terminal import note

COMMANDS = {
    "train": "train or fine-tune a model, or resume a run",
    "decode": "translate lines of text",
    "evaluate": "BLEU and chrF against references",
    "score": "the log-probability of given pairs",
    "trace": "show each stage of one sentence's way through a model",
    "export": "write a model for CTranslate2 or transformers",
    "average": "average a run's checkpoints",
}


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="\n")
    try:
        if command in ("-h", "--help"):
            listed = "".join(f"\n  {name:10}{purpose}" for name, purpose in COMMANDS.items())
            print(f"usage: transformer COMMAND [--help], or transformer --version\n{listed}")
        elif "--version" in (command, *rest[:1]):
            print(f"transformer {__version__}")
        elif command in COMMANDS:
            tune_process()
            importlib.import_module(f"transformer.cli.{command}").run(rest)
        else:
            raise TransformerError(f"{command!r} is not a command. Choose from {', '.join(COMMANDS)}.")
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has what it wanted. Python would complain as it flushed stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        note(f"error: {_explained(error)}")
        return 2
    return 0


def _explained(error: Exception) -> str:
    if isinstance(error, TransformerError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}." if error.filename else first_line(error)
    if is_out_of_memory(error):
        return f"Out of memory: {first_line(error)}"
    raise error
