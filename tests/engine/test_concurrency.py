"""Several callers at once. Where the order of events matters, generators in one thread take the place of threads."""

import functools
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.engines import LENGTHS, best_ids, decode, engine_for, start
from tests.support.models import SHALLOW, sentences
from transformer import TransformerError
from transformer.decoding.options import DecodeOptions
from transformer.engine.engine import QueueFull
from transformer.engine.runner import ModelRunner
from transformer.search.state import Sentence

SOURCES = sentences(SHALLOW, LENGTHS)


@functools.cache
def expected(**options):
    return best_ids(decode(engine_for(SHALLOW), SOURCES, **options))


@pytest.fixture
def rounds(monkeypatch):
    """For each round that is started, the requests that have a slot in it."""
    seen, real = [], ModelRunner.start_round

    def recording(self, scans):
        real(self, scans)
        seen.append(self.running_requests())

    monkeypatch.setattr(ModelRunner, "start_round", recording)
    return seen


def test_threads_with_different_options_share_a_batch_and_get_their_own_results(rounds):
    options = [{}, {"min_length": 5}, {"beam": 2}]
    wanted, engine = [expected(**each) for each in options], engine_for(SHALLOW)
    jobs = [(source, choice) for source in range(len(SOURCES)) for choice in range(len(options))] * 3
    with ThreadPoolExecutor(8) as threads:
        found = threads.map(lambda job: best_ids(decode(engine, [SOURCES[job[0]]], **options[job[1]]))[0], jobs)
        assert list(found) == [wanted[choice][source] for source, choice in jobs]
    assert any(len({request.options.min_length for request in requests}) == 2 for requests in rounds)


def test_a_short_request_does_not_wait_for_a_long_file(rounds):
    outputs_alone, engine = expected(), engine_for(SHALLOW)
    rounds.clear()
    long = start(engine, SOURCES * 20)
    first = next(long)
    (request,) = rounds[0]
    before = len(request.results)
    assert best_ids(decode(engine, SOURCES[:1])) == outputs_alone[:1]
    assert len(request.results) - before < 20
    assert best_ids([first, *long]) == outputs_alone * 20


@pytest.mark.slow
def test_a_short_request_does_not_wait_for_long_outputs_that_hold_every_slot(rounds, monkeypatch):
    monkeypatch.setattr("transformer.engine.engine.default_slots", lambda *_: 4)
    engine = engine_for(SHALLOW)
    long_sentences = [Sentence(SOURCES[0], 1)] + [Sentence(SOURCES[0], 200)] * 30
    long = engine.generate(long_sentences, DecodeOptions(beam=1, min_length=200))
    next(long)
    (request,) = rounds[0]
    short = [best_ids(decode(engine, [source], batch_size=None))[0] for source in SOURCES[:2]]
    assert len(request.results) == 1
    outputs = best_ids(long)
    assert short == expected()[:2]
    assert [len(ids) for ids in outputs] == [200] * 30
    assert outputs == outputs[:1] * 30


def test_a_paused_stream_takes_no_time_from_other_schedulers(rounds):
    outputs_alone, engine = expected(beam=2), engine_for(SHALLOW)
    paused = start(engine, SOURCES * 3, beam=2)
    first = next(paused)
    rounds.clear()
    decode(engine, SOURCES)
    assert {request.options.beam for requests in rounds for request in requests} == {1}
    assert best_ids([first, *paused]) == outputs_alone * 3


def test_closing_a_stream_frees_its_slots(rounds):
    outputs_alone, engine = expected(), engine_for(SHALLOW)
    abandoned = start(engine, SOURCES * 20)
    next(abandoned)
    abandoned.close()
    rounds.clear()
    assert best_ids(decode(engine, SOURCES)) == outputs_alone
    assert len(set().union(*rounds)) == 1


def test_an_interrupt_in_one_request_loses_nothing_of_another(monkeypatch):
    outputs_alone, engine = expected(), engine_for(SHALLOW)
    other = start(engine, SOURCES * 3)
    first, real = next(other), ModelRunner.start_round

    def interrupted(self, scans):
        real(self, scans)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ModelRunner, "start_round", interrupted)
        decode(engine, SOURCES[:1])
    assert best_ids([first, *other]) == outputs_alone * 3


@pytest.mark.parametrize("method", ["start_round", "finish_round"])
@pytest.mark.parametrize("options", [{}, {"beam": 2}], ids=["same batch", "another batch"])
def test_an_error_from_a_signal_handler_fails_only_its_caller(monkeypatch, method, options):
    outputs_alone, engine = expected(), engine_for(SHALLOW)
    other = add(engine, SOURCES * 3)
    engine.step()
    real = getattr(ModelRunner, method)

    def time_out(*_):
        raise TimeoutError

    def interrupted(self, *arguments):
        real(self, *arguments)
        signal.raise_signal(signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, time_out)
    try:
        with monkeypatch.context() as patch, pytest.raises(TimeoutError):
            patch.setattr(ModelRunner, method, interrupted)
            decode(engine, SOURCES[:1], **options)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (drain(engine), other.error) == ([other], None)
    assert outputs_of(other) == outputs_alone * 3


def test_a_failure_reaches_every_waiting_thread_and_the_engine_goes_on(monkeypatch):
    engine = engine_for(SHALLOW)
    with monkeypatch.context() as patch, ThreadPoolExecutor(4) as threads:
        patch.setattr(ModelRunner, "admit", lambda *_: 1 / 0)
        futures = [threads.submit(decode, engine, [source]) for source in SOURCES[:8]]
        assert all(isinstance(future.exception(60), ZeroDivisionError) for future in futures)
    assert best_ids(decode(engine, SOURCES)) == expected()


def add(engine, sources, **options):
    options = DecodeOptions(**{"beam": 1, "min_length": 0, "batch_size": 4} | options)
    return engine.add_request([Sentence(ids, len(ids) + 5) for ids in sources], options)


def drain(engine):
    ended = []
    while engine.has_unfinished_requests():
        ended += engine.step()
    return ended


def outputs_of(request):
    return best_ids(request.results[index] for index in range(len(request.sentences)))


def test_steps_return_each_added_request_once_with_its_own_results():
    engine = engine_for(SHALLOW)
    first, empty = add(engine, SOURCES), add(engine, [])
    ended = engine.step() + engine.step()
    late = add(engine, SOURCES[:3], beam=2)
    ended += drain(engine)
    assert sorted(map(id, ended)) == sorted(map(id, (first, empty, late)))
    assert (outputs_of(first), outputs_of(late)) == (expected(), expected(beam=2)[:3])
    assert engine.step() == []


def test_an_aborted_request_frees_its_slots_and_is_not_returned(rounds):
    outputs_alone, engine = expected(), engine_for(SHALLOW)
    aborted, other = add(engine, SOURCES * 20), add(engine, SOURCES)
    engine.step()
    engine.abort_request(aborted)
    rounds.clear()
    assert drain(engine) == [other]
    assert (outputs_of(other), set().union(*rounds)) == (outputs_alone, {other})


def test_a_full_queue_refuses_requests_until_there_is_room():
    engine = engine_for(SHALLOW)
    engine.max_queued = len(SOURCES)
    first = add(engine, SOURCES)
    with pytest.raises(QueueFull, match="limit is 20"):
        add(engine, SOURCES[:1])
    assert drain(engine) == [first]
    with pytest.raises(TransformerError, match="A request has 40 sentences"):
        add(engine, SOURCES * 2)
    with pytest.raises(AttributeError):
        engine.add_request([], {"beam": 1})
    assert not engine.has_unfinished_requests()
    engine.abort_request(add(engine, SOURCES))
    last = add(engine, SOURCES)
    assert (drain(engine), outputs_of(last)) == ([last], expected())


def test_a_request_that_another_threads_steps_finish_is_still_returned():
    engine = engine_for(SHALLOW)
    added = add(engine, SOURCES[:1])
    with ThreadPoolExecutor(1) as thread:
        assert best_ids(thread.submit(decode, engine, SOURCES).result()) == expected()
    assert (drain(engine), outputs_of(added)) == ([added], expected()[:1])


def test_a_failed_request_is_returned_with_its_error(monkeypatch):
    engine = engine_for(SHALLOW)
    monkeypatch.setattr(ModelRunner, "admit", lambda *_: 1 / 0)
    request = add(engine, SOURCES)
    assert drain(engine) == [request] and isinstance(request.error, ZeroDivisionError)
