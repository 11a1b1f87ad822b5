"""Several callers at once. Where the order of events matters, lazy calls in one thread stand in for threads."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.engines import LENGTHS, best_ids, decode, engine_for, start
from tests.support.models import SHALLOW, sentences
from transformer.decoding.options import DecodeOptions
from transformer.engine import engine as queue
from transformer.engine.engine import QueueFull
from transformer.engine.runner import ModelRunner
from transformer.search.state import Sentence

SOURCES = sentences(SHALLOW, LENGTHS)


@functools.cache
def expected(**options):
    return best_ids(decode(engine_for(SHALLOW), SOURCES, **options))


@pytest.fixture
def rounds(monkeypatch):
    """For each round that is started, the calls that have a slot in it."""
    seen, real = [], ModelRunner.start_round

    def watched(self, scans):
        real(self, scans)
        seen.append(self.running_requests())

    monkeypatch.setattr(ModelRunner, "start_round", watched)
    return seen


def test_threads_with_their_own_options_share_the_pool_and_get_their_own_answers(rounds):
    options = [{}, {"min_length": 5}, {"beam": 2}]
    wanted, engine = [expected(**each) for each in options], engine_for(SHALLOW)
    jobs = [(source, choice) for source in range(len(SOURCES)) for choice in range(len(options))] * 3
    with ThreadPoolExecutor(8) as threads:
        found = threads.map(lambda job: best_ids(decode(engine, [SOURCES[job[0]]], **options[job[1]]))[0], jobs)
        assert list(found) == [wanted[choice][source] for source, choice in jobs]
    assert any(len({call.options.min_length for call in calls}) == 2 for calls in rounds)


def test_a_short_call_does_not_wait_for_a_long_file(rounds):
    answers, engine = expected(), engine_for(SHALLOW)
    rounds.clear()
    long = start(engine, SOURCES * 20)
    first = next(long)
    (call,) = rounds[0]
    before = len(call.results)
    assert best_ids(decode(engine, SOURCES[:1])) == answers[:1]
    assert len(call.results) - before < 20
    assert best_ids([first, *long]) == answers * 20


@pytest.mark.slow
def test_a_short_call_does_not_wait_for_long_outputs_that_hold_every_slot(rounds, monkeypatch):
    monkeypatch.setattr(queue, "default_slots", lambda *_: 4)
    engine = engine_for(SHALLOW)
    jobs = [Sentence(SOURCES[0], 1)] + [Sentence(SOURCES[0], 200)] * 30
    long = engine.generate(jobs, DecodeOptions(beam=1, min_length=200))
    next(long)
    (call,) = rounds[0]
    short = [best_ids(decode(engine, [source], batch_size=None))[0] for source in SOURCES[:2]]
    assert len(call.results) == 1
    outputs = best_ids(long)
    assert short == expected()[:2]
    assert [len(ids) for ids in outputs] == [200] * 30
    assert outputs == outputs[:1] * 30


def test_a_stream_that_is_put_aside_takes_no_time_from_other_kinds(rounds):
    answers, engine = expected(beam=2), engine_for(SHALLOW)
    paused = start(engine, SOURCES * 3, beam=2)
    first = next(paused)
    rounds.clear()
    decode(engine, SOURCES)
    assert {call.options.beam for calls in rounds for call in calls} == {1}
    assert best_ids([first, *paused]) == answers * 3


def test_a_caller_who_leaves_frees_the_slots(rounds):
    answers, engine = expected(), engine_for(SHALLOW)
    abandoned = start(engine, SOURCES * 20)
    next(abandoned)
    abandoned.close()
    rounds.clear()
    assert best_ids(decode(engine, SOURCES)) == answers
    assert len(set().union(*rounds)) == 1


def test_an_interrupt_in_one_call_loses_nothing_of_another(monkeypatch):
    answers, engine = expected(), engine_for(SHALLOW)
    other = start(engine, SOURCES * 3)
    first, real = next(other), ModelRunner.start_round

    def interrupted(self, scans):
        real(self, scans)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ModelRunner, "start_round", interrupted)
        decode(engine, SOURCES[:1])
    assert best_ids([first, *other]) == answers * 3


def test_a_failure_reaches_every_waiting_thread_and_the_engine_goes_on(monkeypatch):
    engine = engine_for(SHALLOW)
    with monkeypatch.context() as patch, ThreadPoolExecutor(4) as threads:
        patch.setattr(ModelRunner, "admit", lambda *_: 1 / 0)
        calls = [threads.submit(decode, engine, [source]) for source in SOURCES[:8]]
        assert all(isinstance(call.exception(60), ZeroDivisionError) for call in calls)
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
    answers, engine = expected(), engine_for(SHALLOW)
    aborted, other = add(engine, SOURCES * 20), add(engine, SOURCES)
    engine.step()
    engine.abort_request(aborted)
    rounds.clear()
    assert drain(engine) == [other]
    assert (outputs_of(other), set().union(*rounds)) == (answers, {other})


def test_a_full_queue_refuses_requests_until_there_is_room():
    engine = engine_for(SHALLOW)
    engine.max_queued = len(SOURCES)
    first = add(engine, SOURCES)
    with pytest.raises(QueueFull, match="limit is 20"):
        add(engine, SOURCES[:1])
    assert drain(engine) == [first]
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
