"""Whatever the model, a session is a value: it forks, rewinds, rolls back, spills and resumes."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import cache, partial
from itertools import count, pairwise
from pathlib import Path
from unittest.mock import patch

import pytest

from tenuto import Engine
from tests.engine.support import assert_empty
from tests.families.kinds import KINDS

TURNS = 3
ASIDE = 33
"""Its question is longer than the others, so that even a short window samples otherwise."""


class Script:
    """Takes a kind's turns, and knows what they give in a session that nothing disturbs."""

    def __init__(self, kind):
        self.kind, self.replies, self.costs = kind, [], []
        with self.engine(prefix_cache=False) as engine:
            session = self.session(engine)
            for index in range(TURNS):
                before = engine.stats()
                self.replies.append(self.send(session, index))
                self.costs.append(engine.stats().computed - before.computed)
                if index == 1:
                    self.steps = engine.stats().steps - before.steps
            self.nbytes = session.nbytes

    def engine(self, **options):
        return Engine(self.kind.model, **{"memory": "256MiB"} | options)

    def session(self, engine, *arguments, **options):
        return engine.session(*arguments, **options, **self.kind.settings)

    def send(self, session, index):
        content, options = self.kind.turn(index)
        return session.send(content, **options)

    def play(self, session, *indices):
        for index in indices:
            self.check(self.send(session, index), index)
        return session

    def check(self, reply, index):
        assert self.kind.numbers(reply) == self.expected(index)

    def expected(self, index):
        numbers = self.kind.numbers(self.replies[index])
        return pytest.approx(numbers, abs=self.kind.tolerance, rel=0)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("kinds")


@pytest.fixture(scope="module")
def script_of(root):
    return cache(lambda name: Script(KINDS[name](root / name)))


@pytest.fixture(params=KINDS)
def script(request, script_of):
    return script_of(request.param)


@contextmanager
def after_batch(engine, number, act):
    """Call `act` once a batch has been computed, before its results are taken."""
    scheduler, batches = engine._runtime.scheduler, count()
    compute = scheduler._compute

    def computing(tasks, items):
        work = tasks[0].last_work
        run = work.run
        with patch.object(work, "run", lambda items: (run(items), act_if_due())[0]):
            return compute(tasks, items)

    def act_if_due():
        if next(batches) == number:
            act()

    with patch.object(scheduler, "_compute", computing):
        yield


def test_a_reply_depends_on_earlier_turns_and_only_what_is_new_is_computed(script):
    with script.engine() as engine:
        session = script.session(engine)
        script.send(session, ASIDE)
        assert script.kind.numbers(script.send(session, 1)) != script.expected(1)
    if script.kind.reuses:
        for before, reply in pairwise(script.replies):
            assert reply.usage.cached_tokens >= script.kind.reuses(before.usage)


def test_forks_share_every_byte_and_then_go_their_own_ways(script):
    with script.engine() as engine:
        session = script.play(script.session(engine), 0, 1)
        before = engine.stats().resident_bytes
        twin, other, earlier = session.fork(), session.fork(), session.fork(at=1)
        assert engine.stats().resident_bytes == before
        turns = {other: ASIDE, session: 2, earlier: 1}
        replies = engine.send_all([(each, *script.kind.turn(i)) for each, i in turns.items()])
        script.check(replies[1], 2)
        script.check(replies[2], 1)
        for each in turns:
            each.delete()
        script.play(twin, 2).delete()
        assert_empty(engine)


def test_a_rewind_forgets_what_came_after(script):
    with script.engine() as engine:
        session = script.play(script.session(engine), 0, 1)
        script.send(session, ASIDE)
        session.rewind()
        script.play(session, 2).rewind(to=1)
        assert script.play(session, 1).turns == 2


def test_a_turn_that_fails_or_is_interrupted_changes_nothing(script):
    def fail():
        raise RuntimeError("injected")

    interrupt = partial(signal.raise_signal, signal.SIGINT)
    failures = [(script.steps - 1, fail), (1, interrupt), (0, fail)]
    with script.engine() as engine:
        session = script.play(script.session(engine), 0)
        before = engine.stats().resident_bytes
        for number, act in failures:
            error = RuntimeError if act is fail else KeyboardInterrupt
            with after_batch(engine, number, act), pytest.raises(error):
                script.send(session, 1)
            assert (session.turns, engine.stats().resident_bytes) == (1, before)
        script.play(session, 1).delete()
        assert_empty(engine)


def test_a_session_goes_on_from_a_store_and_from_a_file(script, tmp_path):
    stored = {"store": tmp_path / "store", "store_cache": True, "prefix_cache": False}
    with script.engine(**stored) as engine:
        session = script.play(script.session(engine, "a"), 0)
        session.suspend()
        assert engine.stats().resident_bytes == 0
        script.play(session, 1).save(tmp_path / "file")
    with script.engine(**stored) as engine:
        script.play(engine.session("a", create=False), 2)
        assert engine.stats().computed == script.costs[2]
    with script.engine(prefix_cache=False) as engine:
        session = script.play(engine.load(tmp_path / "file"), 2)
        assert engine.stats().computed == script.costs[2]
        session.rewind(to=1)
        script.play(session, 1)


def test_sessions_that_do_not_fit_together_spill_and_come_back(script):
    memory = max(script.nbytes * 3 // 2, script.kind.least_memory)
    with script.engine(memory=memory, prefix_cache=False) as engine:
        sessions = [script.session(engine) for _ in range(script.kind.crowd)]
        for index in range(TURNS):
            for reply in engine.send_all([(each, *script.kind.turn(index)) for each in sessions]):
                script.check(reply, index)
        assert engine.stats().spills
        for session in sessions:
            session.delete()
        assert_empty(engine)


def test_every_kind_goes_on_in_a_new_process_and_computes_only_what_is_new(script_of, root):
    for name in KINDS:
        script = script_of(name)
        with script.engine(store=root / f"{name}.store", store_cache=True) as engine:
            script.play(script.session(engine, "a"), 0, 1)
    command = [sys.executable, "-m", "tests.families.resume", root]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    resumed = json.loads(done.stdout)
    for name in KINDS:
        assert resumed[name] == [script_of(name).expected(2), script_of(name).costs[2]], name
