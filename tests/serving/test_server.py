"""The server, through real clients on 127.0.0.1."""

import http.client
import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import lxml.html
import openai
import pytest
from libretranslatepy import LibreTranslateAPI
from prometheus_client.parser import text_string_to_metric_families

from tests.support.compiling import programs_made
from tests.support.runs import SOURCES, start
from transformer.serving import server as serving
from transformer.serving.libretranslate import Page

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's client says so of completions.
KEY = "sesame-1234"
OPTIONS = {"beam": 1, "batch_size": 4, "source_language": "en", "target_language": "zh"}


class Server:
    def __init__(self, port, service=None):
        self.port, self.service, self.url = port, service, f"http://127.0.0.1:{port}"
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)

    def send(self, path, body=None, key=KEY, kind="application/json"):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request(
            "POST" if body else "GET", path, body, {"Authorization": f"Bearer {key}", "Content-Type": kind}
        )
        return connection

    def ask(self, *arguments, **options):
        response = self.send(*arguments, **options).getresponse()
        return response.status, json.loads(response.read())

    def translate(self, q, **more):
        return self.ask("/translate", {"q": q, "source": "en", "target": "zh"} | more)


@pytest.fixture(scope="module")
def server(model):
    listener = serving.bind("127.0.0.1", 0, may_be_public=False)
    service, uvicorn = serving.prepare(model.with_params(model.params), "demo", OPTIONS, [KEY], max_queue=64)
    listener.listen()
    thread = threading.Thread(target=uvicorn.run, args=([listener],))
    thread.start()
    yield Server(listener.getsockname()[1], service)
    uvicorn.should_exit = True
    thread.join()
    service.close()


@pytest.fixture(scope="module")
def expected(model):
    return model.translate_detailed(SOURCES[:24], **OPTIONS)


@pytest.fixture
def paused(server, monkeypatch):
    """Each step of the engine waits for this semaphore."""
    engine, steps = server.service.model.engine, threading.Semaphore(0)
    real = engine.step
    monkeypatch.setattr(engine, "step", lambda: (steps.acquire(), real())[1])
    yield steps
    steps.release(10_000)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_libretranslates_client(server, expected):
    client = LibreTranslateAPI(server.url, KEY)
    assert client.translate(SOURCES[0], "en", "zh") == client.translate(SOURCES[0], "auto", "zh-CN") == expected[0].text
    assert client.detect("The children will buy seven books at school next week.")[0]["language"] == "en"
    assert client.languages() == [
        {"code": "en", "name": "English", "targets": ["zh"]},
        {"code": "zh", "name": "Chinese", "targets": []},
    ]


def test_lists_alternatives_and_forms(server, expected, model):
    assert server.translate([*SOURCES[:2], ""]) == (200, {"translatedText": [expected[0].text, expected[1].text, ""]})
    (best,) = model.translate_detailed(SOURCES[:1], beam=4, n_best=3, batch_size=4)
    others = [each.text for each in best.n_best[1:]]
    assert server.translate(SOURCES[0], alternatives=2)[1] == {"translatedText": best.text, "alternatives": others}
    fields = {"q": SOURCES[0], "source": "en", "target": "zh", "api_key": KEY, "alternatives": 0}
    form = "".join(f'--x\r\nContent-Disposition: form-data; name="{k}"\r\n\r\n{v}\r\n' for k, v in fields.items())
    answer = server.ask("/translate", form + "--x--\r\n", key="", kind="multipart/form-data; boundary=x")
    assert answer == (200, {"translatedText": expected[0].text})


def test_html_keeps_its_markup(server, expected):
    script = "<script>\nif (a < b) alert('We drew a map.');\n</script>"
    page = f'<div class="a"><p>{SOURCES[0]}</p>\n{script}<!-- The end. --><ul><li>{SOURCES[1]}</li></ul></div>'
    found = server.translate(page, format="html")[1]["translatedText"]
    assert found == page.replace(SOURCES[0], expected[0].text).replace(SOURCES[1], expected[1].text)


def test_what_the_model_writes_into_a_page_stays_text():
    page = Page("<p>caf&eacute; &lt;b&gt;</p>")
    assert page.text == "<p>café &lt;b&gt;</p>"
    root = lxml.html.fromstring(page.finish("<p><img src=x onerror=alert(1)> R&D &lt;b&gt;</p>"))
    assert (len(root), root.text) == (0, "<img src=x onerror=alert(1)> R&D <b>")


def test_openais_client(server, expected):
    client, (first, second, *_) = server.openai, expected
    assert [each.id for each in client.models.list()] == [client.models.retrieve("demo").id]
    answer = client.completions.create(model="demo", prompt=SOURCES[:2], temperature=0, frequency_penalty=0)
    assert [(each.text, each.finish_reason) for each in answer.choices] == [(first.text, "stop"), (second.text, "stop")]
    assert answer.usage.prompt_tokens == first.input_tokens + second.input_tokens
    assert answer.usage.completion_tokens == first.output_tokens + second.output_tokens
    messages = [{"role": "system", "content": "Translate."}, {"role": "user", "content": SOURCES[0]}]
    assert client.chat.completions.create(model="demo", messages=messages).choices[0].message.content == first.text
    usage = {"include_usage": True}
    *chunks, last = client.chat.completions.create(model="demo", messages=messages, stream=True, stream_options=usage)
    assert "".join(each.choices[0].delta.content for each in chunks) == first.text
    assert (chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("stop", first.output_tokens)


def test_limits_stops_and_seeds_are_followed(server, expected):
    def complete(prompt=SOURCES[0], **options):
        return server.openai.completions.create(model="demo", prompt=prompt, **options)

    text = expected[0].text
    for prompt in (SOURCES[0], " ".join(SOURCES[:3])):
        short = complete(prompt, max_tokens=2)
        assert (short.choices[0].finish_reason, short.usage.completion_tokens) == ("length", 2)
        assert text.startswith(short.choices[0].text) and short.choices[0].text
    assert complete(max_tokens=10**6).choices[0].text == text
    assert complete(stop=text[3:5]).choices[0].text == text[:3]
    samples = [[each.text for each in complete(temperature=2, n=8, seed=seed).choices] for seed in (1, 1, None, None)]
    assert samples[0] == samples[1] != samples[2] != samples[3]
    assert len(set(samples[0])) > 1


def test_a_stream_sends_text_before_the_output_is_finished(server, expected, monkeypatch, paused):
    monkeypatch.setattr("transformer.engine.scheduler.round_steps", lambda *_: 1)
    paused.release(expected[0].output_tokens)  # The first step only starts a round.
    chunks = server.openai.completions.create(model="demo", prompt=SOURCES[0], stream=True)
    first = next(chunks).choices[0].text
    paused.release(100)
    assert first and first + "".join(each.choices[0].text for each in chunks) == expected[0].text != first


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/translate", {"q": "a", "source": "en", "target": "fr"}, 400, "fr is not supported as the target"),
        ("/translate", {"q": "a", "source": "de", "target": "zh"}, 400, "de is not supported as the source"),
        ("/translate", {"q": "a", "formality": "more"}, 400, "formality"),
        ("/translate", {"q": "a", "alternatives": 4}, 400, "at most 3"),
        ("/translate", {"q": [1]}, 400, "q[0]"),
        ("/translate", {"source": "en"}, 400, "`q`"),
        ("/translate", {"q": "a" * 100_001}, 400, "100,000 characters"),
        ("/translate", {"q": ["a"] * 65}, 400, "the limit is 64"),
        ("/translate", {"q": "a" * 2**20}, 413, "1,048,576 bytes"),
        ("/translate", b'{"q": "\\ud800"}', 400, "UTF-8"),
        ("/translate", b'{"q": "\xff"}', 400, "UTF-8"),
        ("/translate", b'{"q": ' + b"[" * 100_000, 400, "JSON"),
        ("/v1/completions", {"prompt": "a", "model": "gpt"}, 404, "Ask for demo"),
        ("/v1/completions", {"prompt": "a", "logprobs": 0}, 400, "logprobs"),
        ("/v1/completions", {"prompt": "a", "presence_penalty": 1}, 400, "presence_penalty"),
        ("/v1/completions", {"prompt": "a", "temperature": "nan", "stream": True}, 400, "temperature"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "not text"),
        ("/v1/embeddings", {"input": "a"}, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_is_told_its_cause(server, path, body, status, cause):
    found, answer = server.ask(path, body)
    assert (found, cause in (answer["error"]["message"] if path.startswith("/v1") else answer["error"])) == (
        status,
        True,
    )


def test_only_health_metrics_and_languages_need_no_key(server):
    asked = [("/translate", {"q": "a"}), ("/v1/models", None), ("/health", None), ("/languages", None)]
    assert [server.ask(*each, key="wrong")[0] for each in asked] == [403, 401, 200, 200]
    families = text_string_to_metric_families(server.send("/metrics", key="").getresponse().read().decode())
    samples = [each for family in families for each in family.samples if each.name == "transformer_requests_total"]
    assert {"path": "/translate", "status": "403"} in [each.labels for each in samples]


def test_mixed_requests_get_their_own_answers_and_compile_nothing(server, expected):
    paragraph = " ".join(SOURCES[:9])
    others = [
        lambda: server.translate([paragraph, "We drew {count} <b>maps</b> in %s.", "word " * 90]),
        lambda: server.translate(SOURCES[0], alternatives=3),
        lambda: server.ask("/v1/completions", {"prompt": SOURCES[0], "temperature": 0.7, "top_p": 0.9}),
        lambda: server.ask("/v1/completions", {"prompt": SOURCES[0], "temperature": 1.3, "max_tokens": 7}),
    ]
    with programs_made() as made, ThreadPoolExecutor(8) as clients:
        mixed = [clients.submit(each) for each in others]
        found = [answer["translatedText"] for _, answer in clients.map(server.translate, SOURCES[:24])]
    assert found == [each.text for each in expected]
    assert ([each.result()[0] for each in mixed], made) == ([200] * 4, [])


def test_a_full_queue_is_429_until_its_client_leaves(server, expected, paused):
    engine = server.service.model.engine
    leaving = server.send("/translate", {"q": (SOURCES * 2)[:64], "source": "en"})
    eventually(lambda: engine.queued_sentences() == 64)
    assert server.translate(SOURCES[0])[0] == 429
    leaving.close()
    eventually(lambda: engine.queued_sentences() == 0)
    paused.release(1000)
    assert server.translate(SOURCES[0])[1] == {"translatedText": expected[0].text}


def test_a_bug_fails_one_request_and_logs_none_of_its_text(server, expected, monkeypatch, capfd):
    with monkeypatch.context() as patch:
        patch.setattr("transformer.decoding.pipeline.Pipeline.prepare", lambda _, texts, __: int(texts[0]))
        assert server.translate("confidential")[0] == 500
    log = capfd.readouterr().err
    assert ("ValueError" in log, "confidential" in log) == (True, False)
    assert server.translate(SOURCES[0])[1] == {"translatedText": expected[0].text}


def test_another_address_needs_a_key_and_is_refused_before_the_model_is_loaded(cli, tmp_path):
    assert "--api-key-file" in cli("serve", "--model", "absent", "--host", "0.0.0.0")[2]
    status, _, stderr = cli("serve", "--model", "absent", "--api-key-file", KEY)
    assert (status, "readable" in stderr, KEY in stderr) == (2, True, False)


@pytest.mark.slow
def test_sigterm_lets_a_request_finish(run_folder, model, monkeypatch):
    monkeypatch.setenv("PYTHONSAFEPATH", "1")  # Otherwise the package's folders would hide libraries of their names.
    flags = "serve", "--model", run_folder, "--port", 0, "--precision", "float32", "--devices", 2, "--beam", 1
    with start("transformer/__main__.py", *flags) as child:
        try:
            server = Server(int(next(line for line in child.stderr if "Ready" in line).rpartition(":")[2]))
            lines = (SOURCES * 20)[:1000]
            connection = server.send("/translate", {"q": lines, "source": "auto"})
            assert server.ask("/health")[0] == 200
            child.send_signal(signal.SIGTERM)
            assert json.load(connection.getresponse())["translatedText"] == model.translate(lines, beam=1)
            assert (child.wait(30), child.stderr.read()) == (0, "")
        finally:
            child.kill()
