"""OpenAI's API: /v1/completions, /v1/chat/completions and /v1/models."""

import asyncio
import bisect
import os
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated, Any, NamedTuple

import msgspec
from fastapi.responses import StreamingResponse
from msgspec import Meta

from transformer.decoding.results import Translation
from transformer.errors import TransformerError
from transformer.formats.prompts import chat_fields
from transformer.serving.app import Fields, Route, as_refusal, openai_error, parse
from transformer.serving.service import GREEDY, Job, Refusal, Service, sampling
from transformer.terminal import excerpt

# Many clients send these with every request. Each is accepted only with the value that asks for nothing.
NEUTRAL = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs"), 0),
    **dict.fromkeys(("echo", "store"), False),
    **{"best_of": 1, "logit_bias": {}, "suffix": "", "tools": [], "tool_choice": "none"},
    "response_format": {"type": "text"},
}
Count = Annotated[int, Meta(ge=1)]
Stop = Annotated[str, Meta(min_length=1, max_length=256)]


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool = False


class Parameters(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    model: str = ""
    max_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    seed: int | None = None
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    stop: Stop | Annotated[list[Stop], Meta(max_length=4)] = []
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    user: str = ""  # It only names the client's own user.


class Completion(Parameters, kw_only=True):
    prompt: str | Annotated[list[str], Meta(min_length=1)]


class Chat(Parameters, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    max_completion_tokens: Count | None = None


class Choice(NamedTuple):
    text: str
    finish_reason: str
    tokens: int


def routes(service: Service, name: str) -> list[Route]:
    """`name` is the value of --model. A folder is listed by its own name alone, and not by its path."""
    listed = os.path.basename(os.path.abspath(name)) if os.path.isdir(name) else name
    description = {"id": listed, "object": "model", "created": int(time.time()), "owned_by": "transformer"}

    def checked(fields: Fields, kind: type[Completion] | type[Chat]) -> Any:
        for parameter, neutral in NEUTRAL.items():
            if fields.pop(parameter, None) not in (None, neutral):
                raise Refusal(400, f"{parameter} is not supported, except as {msgspec.json.encode(neutral).decode()}.")
        fields["logprobs"] = None if fields.get("logprobs") is False else fields.get("logprobs")
        request: Any = parse(fields, kind)
        if request.model not in ("", name, listed):
            raise Refusal(404, f"There is no model {excerpt(request.model)} here. Ask for {listed}.", "model_not_found")
        return request

    async def models(_: Fields) -> Fields:
        return {"object": "list", "data": [description]}

    async def one_model(_: Fields) -> Fields:
        return description

    async def complete(fields: Fields) -> Any:
        request = checked(fields, Completion)
        prompts = [request.prompt] if isinstance(request.prompt, str) else request.prompt
        return await Answer(service, listed, request, prompts).response()

    async def chat(fields: Fields) -> Any:
        request = checked(fields, Chat)
        request.max_tokens = request.max_completion_tokens or request.max_tokens
        return await Answer(service, listed, request, [_chat_prompt(request.messages, service)]).response()

    return [
        Route("/v1/models", ("GET",), models),
        Route(f"/v1/models/{listed}", ("GET",), one_model),
        Route("/v1/completions", ("POST",), complete),
        Route("/v1/chat/completions", ("POST",), chat),
    ]


def _chat_prompt(messages: list[Fields], service: Service) -> str:
    """A translator or a summariser follows no instructions, and would only translate them. It gets the last message."""
    if messages[-1].get("role") != "user" or not all(isinstance(each.get("role"), str) for each in messages):
        raise Refusal(400, "Each message needs a role, and the last must be the user's.")
    try:
        fields = chat_fields(
            {"messages": messages if service.defaults.task == "generate" else messages[-1:]}, "messages"
        )
    except TransformerError as error:
        raise Refusal(400, str(error)) from None
    return fields["user"] if fields else ""


class Answer:
    """The answer to one request, whole or as a stream of events."""

    def __init__(self, service: Service, model: str, request: Completion | Chat, prompts: list[str]) -> None:
        self._service, self._request, self._is_chat = service, request, isinstance(request, Chat)
        self._texts = [prompt for prompt in prompts for _ in range(request.n)]
        self._stops = [request.stop] if isinstance(request.stop, str) else request.stop
        kind = "chat.completion" + ".chunk" * request.stream if self._is_chat else "text_completion"
        identity = f"{'chat' * self._is_chat}cmpl-{secrets.token_hex(12)}"
        self._header = {"id": identity, "object": kind, "created": int(time.time()), "model": model}

    async def response(self) -> Any:
        if not self._request.stream:
            choices, usage = await self._decode(Job())
            listed = [self._choice(index, each.text, each.finish_reason) for index, each in enumerate(choices)]
            return self._header | {"choices": listed, "usage": usage}
        events = self._events()
        first = await anext(events)  # Until this one, an error can still have its own status.
        return StreamingResponse(_as_stream(first, events), media_type="text/event-stream")

    async def _events(self) -> AsyncGenerator[Fields, None]:
        updates: asyncio.Queue[str | None] = asyncio.Queue()
        loop, sent = asyncio.get_running_loop(), ""
        job = Job(on_text=lambda text: loop.call_soon_threadsafe(updates.put_nowait, text))
        work = asyncio.ensure_future(self._decode(job))
        work.add_done_callback(lambda _: updates.put_nowait(None))
        try:
            while (text := await updates.get()) is not None:
                # The end is held back for as long as it may be the start of a stop sequence.
                text = self._before_stop(text)[: max(len(text) - max(map(len, self._stops), default=0), 0)]
                if len(text) > len(sent):
                    yield self._header | {"choices": [self._choice(0, text[len(sent) :], None, is_first=not sent)]}
                    sent = text
        finally:
            work.cancel()
        choices, usage = work.result()
        for index, (text, finish_reason, _) in enumerate(choices):
            yield self._header | {"choices": [self._choice(index, text[len(sent) :], None, is_first=not sent)]}
            yield self._header | {"choices": [self._choice(index, "", finish_reason, is_first=False)]}
        if self._request.stream_options.include_usage:
            yield self._header | {"choices": [], "usage": usage}

    async def _decode(self, job: Job) -> tuple[list[Choice], Fields]:
        request = self._request
        overrides: dict[str, Any] = {}
        if request.temperature == 0:
            overrides |= GREEDY
        elif request.temperature or (request.top_p or 1) < 1:
            overrides |= sampling(request.temperature, request.top_p)
        if request.max_tokens:
            limit = min(request.max_tokens, self._service.max_output_tokens)
            overrides |= {"max_length": limit, "min_length": min(self._service.defaults.min_length, limit)}
        first_line = secrets.randbits(62) if request.seed is None else request.seed << 20
        translations = await self._service.translate(self._texts, overrides, job, first_line)
        choices = list(map(self._cut, translations))
        inputs, outputs = (
            sum(each.input_tokens for each in translations[:: request.n]),
            sum(each[2] for each in choices),
        )
        return choices, {"prompt_tokens": inputs, "completion_tokens": outputs, "total_tokens": inputs + outputs}

    def _cut(self, translation: Translation) -> Choice:
        """The search limits each sentence, but max_tokens is for the whole text."""
        choice = Choice(
            translation.text, "length" if "truncated" in translation.flags else "stop", translation.output_tokens
        )
        limit, tokenizer = self._request.max_tokens, self._service.model.tokenizer
        if limit and choice.tokens > limit:
            ends = range(len(choice.text) + 1)
            end = (
                bisect.bisect(ends, limit + 1, key=lambda end: len(tokenizer.encode_target([choice.text[:end]])[0])) - 1
            )
            choice = Choice(choice.text[:end], "length" if end < len(choice.text) else choice.finish_reason, limit)
        text = self._before_stop(choice.text)
        return choice if text == choice.text else choice._replace(text=text, finish_reason="stop")

    def _before_stop(self, text: str) -> str:
        return text[: min((index for stop in self._stops if (index := text.find(stop)) >= 0), default=len(text))]

    def _choice(self, index: int, text: str, finish_reason: str | None, is_first: bool = True) -> Fields:
        message = ({"role": "assistant"} if is_first else {}) | {"content": text}
        body = {"delta" if self._request.stream else "message": message} if self._is_chat else {"text": text}
        return {"index": index, **body, "logprobs": None, "finish_reason": finish_reason}


async def _as_stream(first: Fields, rest: AsyncGenerator[Fields, None]) -> AsyncIterator[bytes]:
    def event(value: Fields) -> bytes:
        return b"data: " + msgspec.json.encode(value) + b"\n\n"

    try:
        yield event(first)
        async for each in rest:
            yield event(each)
        yield b"data: [DONE]\n\n"
    except Exception as error:
        yield event(openai_error(as_refusal(error)))
    finally:
        await rest.aclose()
