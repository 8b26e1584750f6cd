from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from tenuto import Engine
from tests.engine.support import GREEDY, PAGE, assert_empty, bits, cold, watched

SYSTEM = "Answer as the keeper of a lighthouse would. " * 14


def test_a_fork_of_2048_tokens_copies_nothing(tiny_model):
    with Engine(tiny_model) as engine:
        chat = engine.session()
        chat.send("x" * 2048, **GREEDY)
        before = engine.stats()
        forks = [chat.fork() for _ in range(50)]
        assert engine.stats().resident_bytes == before.resident_bytes > 64 * PAGE
        assert engine.stats().computed == before.computed
        assert forks[0].nbytes == chat.nbytes


@pytest.mark.parametrize("threads", [False, True])
def test_sixteen_chats_compute_their_system_prompt_once(tiny_model, threads):
    with Engine(watched(tiny_model)) as engine:
        turns = [(engine.session(system=SYSTEM), f"{chr(65 + i)}?") for i in range(16)]
        if threads:
            start = Barrier(16)

            def send(turn):
                start.wait()
                return turn[0].send(turn[1], **GREEDY)

            with ThreadPoolExecutor(16) as pool:
                replies = list(pool.map(send, turns))
        else:
            replies = engine.send_all(turns, **GREEDY)
            assert [1] * 16 in engine.model.decoder.batches
        shared = len(f"_system\n{SYSTEM}_\n_user\n")
        assert sorted(reply.usage.cached_tokens for reply in replies) == [0] + [shared] * 15
        own = sum(reply.usage.prompt_tokens - shared + 11 for reply in replies)
        assert sum(map(sum, engine.model.decoder.batches)) == shared + own
    assert [bits(replies[3])] == cold(tiny_model, ["D?"], system=SYSTEM)


def test_a_follower_takes_over_when_the_turn_it_waits_for_fails(tiny_model):
    with Engine(watched(tiny_model)) as engine:
        decoder = engine.model.decoder

        def fail_once(segments):
            if len(decoder.batches) == 2:
                raise RuntimeError("injected")

        decoder.before_step = fail_once
        turns = [(engine.session(system=SYSTEM), "Hi") for _ in range(2)]
        failed, reply = engine.send_all(turns, return_exceptions=True, **GREEDY)
    assert isinstance(failed, RuntimeError)
    assert [bits(reply)] == cold(tiny_model, ["Hi"], system=SYSTEM)


def test_tenants_and_salts_share_no_prefix(tiny_model):
    with Engine(tiny_model) as engine:

        def cached(tenant, salt):
            chat = engine.session(tenant=tenant, system=SYSTEM)
            return chat.send("Hi", cache_salt=salt, **GREEDY).usage.cached_tokens

        scopes = [("", ""), ("x", ""), ("", "x"), ("", "y"), ("x", "x")]
        assert [cached(*scope) for scope in scopes] == [0] * 5
        assert all(cached(*scope) > len(SYSTEM) for scope in scopes)


def test_rows_computed_under_one_salt_are_not_offered_under_another(tiny_model):
    with Engine(tiny_model) as engine:
        chat = engine.session(system=SYSTEM)
        chat.send("Hi", cache_salt="a", **GREEDY)
        chat.send("Again", cache_salt="b", **GREEDY)
        reply = engine.session(system=SYSTEM).send("Hi", cache_salt="b", **GREEDY)
        assert reply.usage.cached_tokens == 0


def test_a_prefix_outlives_its_session_as_cache_not_as_resident_bytes(tiny_model):
    with Engine(tiny_model) as engine:
        engine.session(system=SYSTEM).send("Hi", **GREEDY)
        assert_empty(engine)
        assert engine.stats().cached_bytes >= len(SYSTEM) // 32 * PAGE
        reply = engine.session(system=SYSTEM[:100] + "!").send("Hi", **GREEDY)
        assert reply.usage.cached_tokens == len("_system\n") + 100
