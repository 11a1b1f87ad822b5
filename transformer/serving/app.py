"""The HTTP application: what both APIs share, which is bodies, keys, errors and metrics."""

import asyncio
import hmac
import time
import traceback
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from transformer.serving.service import Refusal, Service
from transformer.terminal import excerpt, note

MAX_BODY_BYTES = 2**20
MAX_FORM_FIELDS = 2048
BODY_SECONDS = 30
CLIENT_LEFT = 499  # This is nginx's status for it. Only the metrics see it.
FORMS = ("application/x-www-form-urlencoded", "multipart/form-data")

Fields = dict[str, Any]
Handler = Callable[[Fields], Awaitable[Any]]  # It returns a Response, or a value for JSON.
Parameters = TypeVar("Parameters")


@dataclass(frozen=True)
class Route:
    path: str
    methods: tuple[str, ...]
    handler: Handler
    needs_key: bool = True


def make_app(service: Service, routes: Collection[Route], keys: Collection[str]) -> FastAPI:
    async def health(_: Fields) -> Fields:
        if not service.is_healthy():
            raise Refusal(503, "The engine has stopped.")
        return {"status": "ok"}

    async def metrics(_: Fields) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def no_such_route(request: Request, error: Any) -> Response:
        return _error_response(request.url.path, Refusal(error.status_code, f"{error.detail}."))

    # FastAPI's own documentation pages would load scripts from another host.
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: no_such_route})
    for route in (*routes, Route("/health", ("GET",), health, False), Route("/metrics", ("GET",), metrics, False)):
        app.add_route(route.path, _endpoint(route, service, keys), list(route.methods))
    return app


def parse(fields: Fields, kind: type[Parameters]) -> Parameters:
    """A form's numbers are strings, so those are converted. A null is a parameter that was not given."""
    try:
        return msgspec.convert({name: value for name, value in fields.items() if value is not None}, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Refusal(
            400, f"{excerpt(str(error).replace('Object contains unknown field', 'Unsupported parameter'))}."
        ) from None


def _endpoint(route: Route, service: Service, keys: Collection[str]) -> Callable[[Request], Awaitable[Response]]:
    async def answer(request: Request) -> Response:
        fields = await _read_fields(request)
        given = request.headers.get("authorization", "").partition(" ")[2], fields.pop("api_key", "")
        if keys and route.needs_key and not any(_is_same(each, key) for each in given for key in keys):
            raise Refusal(401 if _is_openai(route.path) else 403, "A valid API key is needed.", "invalid_api_key")
        # The body has been read, so the only message that can still come says that the client has left.
        work, left = asyncio.ensure_future(route.handler(fields)), asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait((work, left), return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise ClientDisconnect
        finally:
            work.cancel()
            left.cancel()
        return result if isinstance(result := work.result(), Response) else _json_response(result)

    async def endpoint(request: Request) -> Response:
        started = time.perf_counter()
        try:
            response = await answer(request)
        except ClientDisconnect:
            response = Response(status_code=CLIENT_LEFT)
        except Exception as error:
            response = _error_response(route.path, as_refusal(error))
        service.metrics.requests.labels(route.path, response.status_code).inc()
        service.metrics.seconds.labels(route.path).observe(time.perf_counter() - started)
        return response

    return endpoint


async def _read_fields(request: Request) -> Fields:
    """Return the fields of the query and of the body. A field that comes several times is a list."""
    body = await _read_body(request)
    pairs: list[tuple[str, Any]] = request.query_params.multi_items()
    # curl calls its data a form unless it is told otherwise, and no form begins with a brace.
    if request.headers.get("content-type", "").lower().startswith(FORMS) and not body.lstrip().startswith(b"{"):

        async def receive() -> Fields:
            return {"type": "http.request", "body": body}

        try:
            async with Request(request.scope, receive).form(max_files=0, max_fields=MAX_FORM_FIELDS) as form:
                pairs += form.multi_items()
        except (HTTPException, ValueError, LookupError):
            raise Refusal(400, f"The form is not valid, or has a file, or over {MAX_FORM_FIELDS:,} fields.") from None
        body = b""
    by_name: dict[str, list[Any]] = {}
    for name, value in pairs:
        by_name.setdefault(name, []).append(value)
    try:
        in_json = msgspec.json.decode(body, type=Fields) if body else {}
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise Refusal(400, "The body must be a JSON object in UTF-8, or a form.") from None
    return {name: values if values[1:] else values[0] for name, values in by_name.items()} | in_json


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            if int(request.headers.get("content-length", 0)) <= MAX_BODY_BYTES:
                async for chunk in request.stream():
                    if len(body := body + chunk) > MAX_BODY_BYTES:
                        break
                else:
                    return bytes(body)
    except TimeoutError:
        raise Refusal(408, f"The body must arrive within {BODY_SECONDS} seconds.") from None
    raise Refusal(413, f"The body is larger than the limit of {MAX_BODY_BYTES:,} bytes.")


def _is_same(given: Any, key: str) -> bool:
    return isinstance(given, str) and hmac.compare_digest(given.encode(errors="replace"), key.encode())


def as_refusal(error: Exception) -> Refusal:
    """Any other error is a bug. Its message may quote the user's text, so only its kind and place are logged."""
    if isinstance(error, Refusal):
        return error
    note(f"A request failed with {type(error).__name__}:\n{''.join(traceback.format_tb(error.__traceback__))}")
    return Refusal(500, "The server failed on this request.")


def openai_error(refusal: Refusal) -> Fields:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(refusal), "type": kind, "param": None, "code": refusal.code}}


def _error_response(path: str, refusal: Refusal) -> Response:
    response = _json_response(openai_error(refusal) if _is_openai(path) else {"error": str(refusal)}, refusal.status)
    if refusal.status == 429:
        response.headers["Retry-After"] = "1"
    return response


def _json_response(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def _is_openai(path: str) -> bool:
    return path.startswith("/v1/")
