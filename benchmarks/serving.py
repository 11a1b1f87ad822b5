"""The server beside batch decoding, and beside CTranslate2 behind the same kind of handler.

python benchmarks/serving.py --data data/newstest2014

The clients run on the same cores as the server, and each sends one sentence at a time to /translate.
"""

import asyncio
import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import aiohttp
import tyro
from harness import CORES, in_turn, ratios, shown, spread
from subject import T5_SMALL, Subject
from workers import Worker, in_own_process

SINGLE_LINES, PEER_LINES = 30, 96
BAD_BODIES = [b"{", b'{"q": 1}', b'{"q": "a", "target": "xx"}', b"\xff", b'{"q": "%s"}' % (b"a " * 600_000)]


@contextlib.contextmanager
def started(*command: Any) -> Iterator[tuple[str, int]]:
    """Yield a server's URL and its process id."""
    with subprocess.Popen([sys.executable, *map(str, command)], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(line for line in process.stderr if line.startswith("Ready")).split()[-1], process.pid
        finally:
            process.terminate()


def serve_peer(data: str, model: str, folder: str, beam: str) -> None:
    import socket

    import uvicorn
    from decoders import CTranslate2
    from fastapi import FastAPI, Request, Response

    peer = CTranslate2(Subject(model, Path(data), ("en", "de")), True, "int8", Path(folder), CORES)

    async def translate(request: Request) -> Response:
        ((text, _),) = await asyncio.to_thread(peer.decode, [(await request.json())["q"]], int(beam), None)
        return Response(json.dumps({"translatedText": text}), media_type="application/json")

    (app := FastAPI()).add_route("/translate", translate, ["POST"])
    listener = socket.socket(proto=socket.IPPROTO_TCP)
    listener.bind(("127.0.0.1", 0))
    listener.listen(2048)
    print(f"Ready at http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])


def session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


def body_for(text: str | list[str]) -> bytes:
    return json.dumps({"q": text, "source": "en", "target": "de"}).encode()


async def sentences_per_second(url: str, lines: list[str], clients: int) -> float:
    waiting = iter(lines)

    async def client() -> None:
        for line in waiting:
            async with http.post(f"{url}/translate", data=body_for(line), raise_for_status=True) as response:
                await response.read()

    async with session() as http:
        begun = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(clients)))
        return len(lines) / (time.perf_counter() - begun)


async def latency(url: str, direct: Worker, lines: list[str], beam: int, rounds: int) -> list[list[float]]:
    """Each round's milliseconds for a sentence, and their excess over `translate`. The two take turns on each line."""

    async def both(line: str) -> tuple[float, float]:
        begun = time.perf_counter()
        async with http.post(f"{url}/translate", data=body_for(line), raise_for_status=True) as response:
            await response.read()
        served = time.perf_counter() - begun
        return 1000 * served, 1000 * (served - direct.call("all_at_once", [line], beam, None).seconds)

    async with session() as http:
        _, *times = [[await both(line) for line in lines] for _ in range(1 + rounds)]  # The first round compiles.
    return [[statistics.mean(each[column] for each in one_round) for one_round in times] for column in (0, 1)]


async def overload(url: str, process: int, expected: dict[str, str], minutes: float) -> None:
    """More clients than the server takes. Some send bad requests or long lists, and some leave before their answer."""
    deadline, outcomes, lines = time.monotonic() + 60 * minutes, Counter[Any](), list(expected)

    async def client(chance: random.Random) -> None:
        while time.monotonic() < deadline:
            kind, texts = chance.random(), chance.choices(lines, k=chance.choice([1, 1, 1, 30]))
            body = chance.choice(BAD_BODIES) if kind < 0.2 else body_for(texts)
            try:
                async with asyncio.timeout(0.3 if kind > 0.9 else 600), http.post(f"{url}/translate", data=body) as got:
                    outcomes[got.status] += 1
                    answer = await got.json()
                outcomes["wrong"] += got.status == 200 and answer["translatedText"] != list(map(expected.get, texts))
                await asyncio.sleep(got.status != 200)
            except (TimeoutError, aiohttp.ClientError) as error:
                outcomes[type(error).__name__] += 1

    async def watch() -> None:
        while time.monotonic() < deadline:
            await asyncio.sleep(6 * minutes)
            resident = int(Path(f"/proc/{process}/statm").read_text().split()[1]) * 4096 / 2**20
            print(f"overload {resident:,.0f} MB, {dict(outcomes)}", flush=True)

    async with session() as http:
        await asyncio.gather(watch(), *(client(random.Random(seed)) for seed in range(600)))


def main(
    data: Path,
    model: str = T5_SMALL,
    parts: tuple[Literal["throughput", "latency", "overload"], ...] = ("throughput", "latency", "overload"),
    beam: int = 1,
    lines: int = 1000,
    clients: int = 32,
    rounds: int = 3,
    minutes: float = 10,
) -> None:
    """`model` translates English to German. The overload is in float32, so that each answer can be checked."""
    subject = Subject(model, data, ("en", "de"))
    sources = subject.sources(lines)
    serve = "-m", "transformer", "serve", "--model", model, "--port", 0, "--beam", beam
    with contextlib.ExitStack() as stack:
        if set(parts) - {"overload"}:
            url, _ = stack.enter_context(started(*serve))
            direct = stack.enter_context(Worker("decoders.Ours", subject, True, "auto"))
        if "throughput" in parts:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model")
            in_own_process("decoders.convert_for_ctranslate2", subject, folder)
            peer, _ = stack.enter_context(started(__file__, "peer", data, model, folder, beam))
            direct.call("warm_up", sources, beam)
            few = subject.sources(min(lines, PEER_LINES))
            speeds = in_turn(
                {
                    "server": lambda: asyncio.run(sentences_per_second(url, sources, clients)),
                    "batch": lambda: len(sources) / direct.call("all_at_once", sources, beam, None).seconds,
                    "ctranslate2": lambda: asyncio.run(sentences_per_second(peer, few, clients)),
                },
                rounds,
            )
            for name, each in speeds.items():
                lead = shown(ratios(speeds["server"], each), 2)
                print(f"{name:12} {shown(spread(each), 1)} sentences/s; the server has {lead} times that")
        if "latency" in parts:
            served, added = asyncio.run(latency(url, direct, subject.sources(SINGLE_LINES), beam, rounds))
            print(f"one client: {statistics.median(served):.1f} ms a sentence; HTTP adds {shown(spread(added), 1)} ms")
    if "overload" in parts:
        with Worker("decoders.Ours", subject, True, "float32") as exact:
            few = sources[:200]
            expected = dict(zip(few, exact.call("all_at_once", few, beam, None).texts, strict=True))
        with started(*serve, "--precision", "float32", "--max-queue", 1024) as (url, process):
            asyncio.run(overload(url, process, expected, minutes))


if __name__ == "__main__":
    serve_peer(*sys.argv[2:]) if sys.argv[1:2] == ["peer"] else tyro.cli(main, description=__doc__)
