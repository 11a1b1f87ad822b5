"""Starts the server: its address, its keys, its warm-up and its end."""

import contextlib
import ipaddress
import signal
import socket
from collections.abc import Collection
from typing import Any

import uvicorn

from transformer.decoding.translator import Translator
from transformer.errors import TransformerError, os_errors_for
from transformer.runtime import tune_for_serving
from transformer.serving import libretranslate, openai
from transformer.serving.app import make_app
from transformer.serving.service import Service
from transformer.terminal import escape, note

BACKLOG = 2048


def bind(host: str, port: int, may_be_public: bool) -> socket.socket:
    """Take the address now, so that a mistake is found at once. Connections are refused until the server listens."""
    with os_errors_for(escape(f"{host}:{port}")):
        family, kind, protocol, _, address = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)[0]
        if not (may_be_public or ipaddress.ip_address(address[0]).is_loopback):
            raise TransformerError(
                f"--host {escape(host)} lets other machines use the model. Give --api-key-file, or --no-api-key-needed."
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        return listener


def prepare(
    model: Translator, name: str, options: dict[str, Any], keys: Collection[str], max_queue: int
) -> tuple[Service, uvicorn.Server]:
    service = Service(model, options, max_queue)
    languages = libretranslate.Languages(service, options)
    service.warm_up(languages.any_options())
    if not languages.pairs and service.defaults.task == "translate":
        note("Warning: LibreTranslate's clients need this model's --source-language and --target-language.")
    app = make_app(service, [*libretranslate.routes(service, languages), *openai.routes(service, name)], keys)
    # There is no access log, since a URL may hold a key or a text.
    settings: dict[str, Any] = {"access_log": False, "log_level": "error", "lifespan": "off", "ws": "none"}
    return service, uvicorn.Server(uvicorn.Config(app, backlog=BACKLOG, **settings))


def run(listener: socket.socket, service: Service, server: uvicorn.Server) -> None:
    """Serve until SIGTERM or Ctrl-C. Requests that have begun are then finished."""
    tune_for_serving()
    host, port = listener.getsockname()[:2]
    # uvicorn raises the signal again when it has finished, and that must not count as a failure.
    previous = signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    with contextlib.closing(service), listener:
        try:
            with os_errors_for(f"{host}:{port}"):
                listener.listen(BACKLOG)
            note(f"Ready at http://{f'[{host}]' if ':' in host else host}:{port}")
            server.run([listener])
        finally:
            signal.signal(signal.SIGTERM, previous)
