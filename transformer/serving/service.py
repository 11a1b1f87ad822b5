"""Runs requests on the engine's queue, so that they share batches. It knows nothing of HTTP but its statuses.

One thread steps the engine. Each request has a thread of its own, which waits and builds the text, so the event loop
never waits for any of that.
"""

import asyncio
import functools
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from transformer.decoding.pipeline import Batch, Line, Pipeline
from transformer.decoding.results import NoFiniteScore, Translation
from transformer.decoding.translator import Translator
from transformer.engine.engine import QueueFull
from transformer.engine.request import Request
from transformer.errors import TransformerError
from transformer.search.options import SearchOptions
from transformer.search.state import Sentence

MAX_REQUESTS = 512  # This many may be in progress at once.
MAX_CHARACTERS, MAX_TEXTS = 100_000, 1024  # In one request.
MAX_PIPELINES, TOKENIZER_THREADS = 256, 4
MIN_N_BEST_BEAM = 4
# Clients can choose only among these kinds of search, and each is compiled before the server is ready.
GREEDY: dict[str, Any] = {"beam": 1, "sample": False, "temperature": None, "top_k": None, "top_p": None}


def sampling(temperature: float | None, top_p: float | None) -> dict[str, Any]:
    given = {"temperature": temperature, "top_p": top_p}
    return {"beam": 1, "sample": True} | {name: value for name, value in given.items() if value}


class Refusal(Exception):
    """A request that gets an error. Its message goes to the client, and never to the log."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        named: dict[str, Any] = {"namespace": "transformer", "registry": registry}
        self.requests = Counter("requests", "Requests that have ended.", ["path", "status"], **named)
        self.seconds = Histogram("request_seconds", "Time until the answer begins.", ["path"], **named)
        self.in_progress = Gauge("requests_in_progress", "Requests that are being decoded.", **named)
        self.queued = Gauge("queued_sentences", "Sentences that are waiting or being decoded.", **named)
        self.tokens = Counter("tokens", "Tokens of finished requests.", ["side"], **named)
        self.flags = Counter("flags", "Flags of finished texts.", ["flag"], **named)


class Job:
    """One request's work, which its client may abandon."""

    def __init__(self, on_text: Callable[[str], object] | None = None) -> None:
        self.on_text = on_text  # It gets the whole text so far, each time that a stream has more.
        self.is_cancelled = False
        self.changed = threading.Event()

    def cancel(self) -> None:
        self.is_cancelled = True
        self.changed.set()


class Service:
    def __init__(self, model: Translator, options: dict[str, Any], max_queue: int) -> None:
        self.model, self._options, self._engine = model, options, model.engine
        self._engine.max_queued = max_queue
        self.defaults = model.resolve_options(options)
        self.n_best_beam = max(self.defaults.beam, MIN_N_BEST_BEAM)
        self.max_output_tokens = model.max_output_tokens(self.defaults)
        self.metrics = Metrics()
        self.metrics.in_progress.set_function(lambda: self._in_progress)
        self.metrics.queued.set_function(self._engine.queued_sentences)
        self._pipeline = functools.lru_cache(MAX_PIPELINES)(lambda items: model.pipeline(options | dict(items)))
        self._threads = ThreadPoolExecutor(MAX_REQUESTS, "request")
        # The tokenizer keeps a cache in each thread that uses it, so only a few do.
        self._tokenizing = ThreadPoolExecutor(TOKENIZER_THREADS, "tokenizer")
        self._in_progress = 0
        self._jobs: dict[Request, Job] = {}
        self._has_work = threading.Condition()  # It guards `_jobs`.
        self._is_closed = False
        self._stepper = threading.Thread(target=self._step_until_closed, daemon=True)
        self._stepper.start()

    def warm_up(self, languages: dict[str, Any]) -> None:
        """Compile each search that a request can ask for. `languages` are those of any one request."""
        options = self._options | languages
        self.model.warm_up(**options)
        for search in (GREEDY, sampling(1, 1), sampling(1, 0.5), self.n_best(2)):
            self.model.compile_searches(options | search, is_usual=False)

    def n_best(self, count: int) -> dict[str, Any]:
        return GREEDY | {"beam": self.n_best_beam, "n_best": count}

    def is_healthy(self) -> bool:
        return self._stepper.is_alive()

    def close(self) -> None:
        self._threads.shutdown()
        self._tokenizing.shutdown()
        with self._has_work:
            self._is_closed = True
            self._has_work.notify()
        self._stepper.join()

    @staticmethod
    def check_size(texts: Sequence[str]) -> None:
        if len(texts) > MAX_TEXTS or sum(map(len, texts)) > MAX_CHARACTERS:
            raise Refusal(400, f"A request may have at most {MAX_TEXTS:,} texts and {MAX_CHARACTERS:,} characters.")

    async def translate(
        self, texts: Sequence[str], overrides: dict[str, Any], job: Job | None = None, first_line: int = 0
    ) -> list[Translation]:
        """If this is cancelled, the request's slots are freed. `first_line` and the seed decide what is sampled."""
        self.check_size(texts)
        if self._in_progress >= MAX_REQUESTS:
            raise Refusal(429, f"The server is busy with its limit of {MAX_REQUESTS} requests. Try again later.")
        job, loop = job or Job(), asyncio.get_running_loop()
        self._in_progress += 1
        try:
            return await loop.run_in_executor(self._threads, self._run, texts, overrides, job, first_line)
        except QueueFull as error:
            raise Refusal(429, f"{error} Try again later.") from None
        except TransformerError as error:
            raise Refusal(422 if isinstance(error, NoFiniteScore) else 400, str(error)) from None
        finally:
            self._in_progress -= 1
            job.cancel()

    def _run(self, texts: Sequence[str], overrides: dict[str, Any], job: Job, first_line: int) -> list[Translation]:
        if job.is_cancelled:
            return []
        pipeline = self._pipeline(tuple(sorted(overrides.items())))
        lines = self._tokenizing.submit(pipeline.prepare, texts, first_line).result()
        if any("too_long" in line.flags for line in lines):
            limit = pipeline.max_source_length
            raise Refusal(
                400, f"A text is longer than the model's limit of {limit:,} tokens.", "context_length_exceeded"
            )
        search = functools.partial(self._search, job, _text_so_far(pipeline, lines) if job.on_text else None)
        translations = list(pipeline.translate(lines, search))
        self.metrics.tokens.labels("input").inc(sum(each.input_tokens for each in translations))
        self.metrics.tokens.labels("output").inc(sum(each.output_tokens for each in translations))
        for flag in (flag for each in translations for flag in each.flags):
            self.metrics.flags.labels(flag).inc()
        return translations

    def _search(
        self,
        job: Job,
        text_of: Callable[[list[int]], str] | None,
        sentences: Sequence[Sentence],
        options: SearchOptions,
        word_edges: bytes | None = None,
    ) -> Generator[Batch, None, None]:
        if not sentences:
            return
        with self._has_work:
            request = self._engine.add_request(sentences, options, word_edges, streams=text_of is not None)
            self._jobs[request] = job
            self._has_work.notify()
        try:
            while request.unfinished:
                if job.is_cancelled:
                    raise TransformerError("The client has left.")
                if text_of and job.on_text and request.partial:
                    job.on_text(text_of(request.partial))
                job.changed.wait()
                job.changed.clear()
        finally:
            self._engine.abort_request(request)
            with self._has_work:
                del self._jobs[request]
        if request.error:
            raise request.error
        yield [request.results[index] for index in range(len(sentences))]

    def _step_until_closed(self) -> None:
        while True:
            with self._has_work:
                self._has_work.wait_for(lambda: self._is_closed or self._engine.has_unfinished_requests())
            if self._is_closed:
                return
            self._engine.step()
            with self._has_work:
                for request, job in self._jobs.items():
                    if request.partial or not request.unfinished:
                        job.changed.set()


def _text_so_far(pipeline: Pipeline, lines: Sequence[Line]) -> Callable[[list[int]], str] | None:
    """Text can be sent early only if it is the output of one greedy or sampled search, which nothing rewrites."""
    is_plain = len(lines) == 1 and len(lines[0].parts) == 1 and lines[0].plan is None
    return pipeline.stable_text if is_plain and pipeline.options.beam == 1 else None
