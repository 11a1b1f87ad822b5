"""The entry point: runs a command, and turns its errors into short messages and exit statuses."""

import contextlib
import importlib
import io
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Sequence

from transformer import __version__
from transformer.errors import TransformerError, first_line, is_out_of_memory
from transformer.files import remove_temporary_files
from transformer.runtime import tune_process
from transformer.terminal import escape, note

# Each command has a module in this package and a line of help. The module has a function with the command's name.
COMMANDS = {
    "clean": ("clean", "remove the noisy pairs from a corpus"),
    "train": ("train", "train from scratch, fine-tune, or resume a run"),
    "decode": ("decode", "translate text"),
    "serve": ("serve", "serve a model over HTTP"),
    "evaluate": ("evaluate", "compute BLEU and chrF against references"),
    "score": ("decode", "compute the log-probability of given pairs"),
    "trace": ("model_commands", "show how a model processes one sentence, stage by stage"),
    "export": ("model_commands", "write a model for CTranslate2 or transformers"),
    "average": ("model_commands", "average a run's checkpoints"),
    "benchmark": ("train", "measure training and decoding speed, or compile them for a GPU"),
}
STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]  # Windows has no SIGHUP.
STOP_GRACE_SECONDS = 5


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    _set_up_streams()
    try:
        if command in ("-h", "--help"):
            listed = "".join(f"\n  {name:11}{purpose}" for name, (_, purpose) in COMMANDS.items())
            print(f"usage: transformer COMMAND [--help], or transformer --version\n{listed}")
        elif "--version" in (command, *rest[:1]):
            print(f"transformer {__version__}")
        elif command in COMMANDS:
            tune_process()
            with _exit_on_stop_signals():
                getattr(importlib.import_module(f"transformer.cli.{COMMANDS[command][0]}"), command)(rest)
        else:
            raise TransformerError(f"{command!r} is not a command. Choose from {', '.join(COMMANDS)}.")
        sys.stdout.flush()
    except BrokenPipeError:
        return 0  # The reader of stdout, such as `head`, has finished. Other broken pipes raise TransformerError.
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        note(f"error: {escape(_error_message(error))}")
        return 2
    finally:
        _flush_streams()
    return 0


@contextlib.contextmanager
def _exit_on_stop_signals() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into SystemExit, so that the command removes its temporary files as it ends.

    Python runs a handler only when the main thread returns from native code, which it may never do while it waits for
    another host. So a second thread hears of the signal too, and ends a command that takes too long to stop.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    is_stopping, has_ended = False, threading.Event()

    def stop(number: int, _: object) -> None:
        nonlocal is_stopping
        if not is_stopping:  # A repeated signal would interrupt the clean-up.
            is_stopping = True
            raise SystemExit(128 + number)

    def watch() -> None:
        with receiver:
            for (number,) in iter(lambda: receiver.recv(1), b""):
                # Training has a handler of its own, and may take as long as it needs to save.
                if signal.getsignal(number) is stop and not has_ended.wait(STOP_GRACE_SECONDS):
                    remove_temporary_files()
                    os._exit(128 + number)

    # A signal that is ignored, as SIGHUP is under nohup, stays so.
    numbers = [number for number in STOP_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    threading.Thread(target=watch, daemon=True).start()
    previous_wakeup = signal.set_wakeup_fd(sender.fileno(), warn_on_full_buffer=False)
    try:
        for number in numbers:
            signal.signal(number, stop)
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        has_ended.set()
        signal.set_wakeup_fd(previous_wakeup)
        sender.close()


def _set_up_streams() -> None:
    # If a stream was closed at startup, the next file to be opened would otherwise get its file descriptor.
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="\n")


def _flush_streams() -> None:
    """Redirect a broken stream to /dev/null. Otherwise Python prints an error at exit and changes the status."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _error_message(error: Exception) -> str:
    """Describe an error that the user can fix. Any other error is a bug, and is raised again."""
    if isinstance(error, TransformerError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}." if error.filename else first_line(error)
    if is_out_of_memory(error):
        return f"Out of memory: {first_line(error)}"
    raise error
