"""`transformer serve`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from transformer.cli.decode import decode_options, default_or_models
from transformer.cli.flags import ModelFlags, PromptFlags, parse
from transformer.decoding.options import DecodeOptions
from transformer.errors import TransformerError, import_extra
from transformer.settings import Count, File, flag
from transformer.terminal import note

MODULES = ("fastapi", "uvicorn", "prometheus_client", "python_multipart")


@dataclass(frozen=True, kw_only=True)
class ServerFlags:
    """Server"""

    host: Annotated[str, "ADDRESS"] = "127.0.0.1"
    """The address to listen on. Any but this machine's own needs an API key."""
    port: Annotated[int, Meta(ge=0, le=65535)] = 5000
    """The port. 0 takes any free one."""
    api_key_file: File | None = None
    """A file with one API key on each line. Requests must then have one of them."""
    api_key_needed: bool = True
    """--no-api-key-needed lets other machines use the model without a key."""
    max_queue: Count = 4096
    """How many sentences may be waiting or decoding. Further requests get status 429."""


@dataclass(frozen=True, kw_only=True)
class ServeFlags(ModelFlags, ServerFlags, PromptFlags, DecodeOptions):  # type: ignore[misc]
    """Serve a model over HTTP, with the APIs of LibreTranslate and OpenAI. The flags of decoding are its defaults."""


def serve(arguments: Sequence[str]) -> None:
    settings = parse(ServeFlags, "serve", arguments, default_or_models)
    flags = ServeFlags(**settings)
    for name in settings.keys() & {"details", "n_best", "seed"}:
        raise TransformerError(f"{flag(name)} is not for serve. A request asks for its own alternatives and seed.")
    if flags.api_key_file and not flags.api_key_needed:
        raise TransformerError("--no-api-key-needed can't go with --api-key-file.")
    keys = _read_keys(flags.api_key_file) if flags.api_key_file else []
    options = {name: value for name, value in decode_options(settings).items() if value is not None}
    for module in MODULES:
        import_extra(module, "serve", "serve")
    from transformer.serving import server

    listener = server.bind(flags.host, flags.port, may_be_public=bool(keys) or not flags.api_key_needed)
    model = flags.load()
    model.device_model.free_stored_params()
    note("Compiling. Later starts reuse the result.")
    server.run(listener, *server.prepare(model, flags.model, options, keys, flags.max_queue))


def _read_keys(path: str) -> list[str]:
    try:
        keys = [key for line in Path(path).expanduser().read_text("utf-8-sig").splitlines() if (key := line.strip())]
    except (UnicodeError, OSError) as error:
        # The message names no path, since a user may have given the key itself by mistake.
        raise TransformerError("--api-key-file must name a readable UTF-8 file, with one key on each line.") from error
    if not keys:
        raise TransformerError("--api-key-file names a file that holds no key.")
    return keys
