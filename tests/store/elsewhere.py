"""The parts of tests that need a process of their own."""

import gc
import json
import os
import random
import signal
import subprocess
import sys
import time
import traceback
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import psutil

import tenuto
from tenuto.api import load_model
from tenuto.store import Store, inspection
from tests.store.chats import OPTIONS, Hybrid, say, store_of
from tests.store.small_disk import fill_with_litter, small_disk, used_by
from tests.store.support import files_mentioning


def run(function, *arguments):
    """Call a function of this module in a new process of one thread. JSON carries the result."""
    done = subprocess.run(
        [sys.executable, "-m", __name__, function.__name__, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def crowd(model, budget, chats):
    """Two turns for each chat, with the budget's and the system's view of memory at every step."""
    model, process = load_model(model), psutil.Process()
    texts = [[f"{number} {turn} " * 15 for turn in "ab"] for number in range(int(chats))]
    with tenuto.Engine(model, prefix_cache=False, memory="64MiB") as engine:
        expected, state_bytes = [], 0
        for both in texts:
            with engine.session() as chat:
                expected.append([say(chat, text) for text in both])
                state_bytes += chat._history.state_bytes
        engine.send_all([(engine.session(), "x" * 200) for _ in range(8)], **OPTIONS)

    def real_bytes():
        info = process.memory_info()
        return info.rss - info.shared

    gc.collect()
    before, resident, real, step = real_bytes(), [], [], model.decoder.step

    def measured_step(*arguments):
        resident.append(engine._runtime.pool.budget.resident)
        real.append(real_bytes() - before)
        return step(*arguments)

    model.decoder.step = measured_step
    with tenuto.Engine(model, memory=int(budget)) as engine:
        sessions, right = [engine.session(f"chat {number}") for number in range(len(texts))], 0
        for turn in range(2):
            turns = [(chat, both[turn]) for chat, both in zip(sessions, texts, strict=True)]
            for reply, both in zip(engine.send_all(turns, **OPTIONS), expected, strict=True):
                right += (reply.text, reply.token_ids, reply.logprobs) == both[turn]
        engine._runtime.pool.audit()
        return {
            "right": right,
            "state": state_bytes,
            "resident": max(resident),
            "real": max(real),
            "wakes": engine.stats().wakes,
        }


def kill_midway(work, moments, context):
    """Run `work(pipe)` in a child, which writes a byte at its start and one for each step done."""
    acknowledgements, acknowledge = os.pipe()
    if not (child := os.fork()):
        try:
            with context:
                work(acknowledge)
        finally:
            traceback.print_exc()
            os._exit(1)
    os.close(acknowledge)
    with os.fdopen(acknowledgements, "rb", 0) as pipe:
        # Counting from a step's end puts the moments all over the work on a machine of any speed.
        began, waited = time.perf_counter(), moments.randrange(1, 4)
        heard = sum(len(pipe.read(1)) for _ in range(waited))
        time.sleep(moments.random() * (time.perf_counter() - began) / waited)
        os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        return heard + len(pipe.readall()) - 1


def kills(model, folder, count, disk_bytes=None):
    """Fork a process that chats, kill it, and see what is left; over and over.

    With `disk_bytes`, each turn finds its quota used up by prefixes and garbage.
    """
    model, moments, length = load_model(model), random.Random(0), 6
    texts = [f"This is turn number {turn} of a short chat." for turn in range(length)]
    with tenuto.Engine(model) as engine:
        chat = engine.session()
        replies = [say(chat, text) for text in texts]
        messages = chat.messages

    def work(done, acknowledge):
        """The chats follow one another, so `done` counts turns over all of them."""
        engine = tenuto.Engine(model, store=folder, keep_turns=1, memory="1MiB")
        os.write(acknowledge, b".")
        while True:
            if disk_bytes:
                fill_with_litter(store_of(engine), int(disk_bytes) - used_by(folder))
            chat = engine.session(str(done // length))
            assert say(chat, texts[chat.turns]) == replies[done % length]
            os.write(acknowledge, b".")
            done += 1
            chat.save(f"{folder}.tenuto")
            if chat.turns == length:
                with chat.fork():
                    chat.suspend()
                if done > length:
                    store_of(engine).delete("", str(done // length - 2))
                store_of(engine).gc()

    done = mid_write = 0
    for _ in range(int(count)):
        disk = small_disk(folder, int(disk_bytes), is_quota=True) if disk_bytes else nullcontext()
        acknowledged = done + kill_midway(partial(work, done), moments, disk)
        mid_write += any(Path(folder, "claims").iterdir()) or any(Path(folder, "staging").iterdir())
        for path in Path(folder, "staging").iterdir():
            path.unlink()
        Store(folder).gc()
        assert not any(verdict.problems for verdict in inspection.verify(Store(folder)))
        with tenuto.Engine(model, store=folder) as engine:
            stored = {int(each.id): each.turns for each in engine.sessions()}
            done = max((number * length + turns for number, turns in stored.items()), default=0)
            assert done - acknowledged in (0, 1)
            chats = [engine.session(str(number)) for number in stored]
            if Path(f"{folder}.tenuto").exists():
                chats.append(engine.load(f"{folder}.tenuto"))
            assert all(chat.messages == messages[: 2 * chat.turns] for chat in chats)
    return {"turns": done, "mid_write": mid_write}


def kills_while_moving(old, new, folder, count):
    """Each chat takes a turn with its cache, two on another model with none, and is erased."""
    old, new, moments = load_model(old), load_model(new), random.Random(0)
    words, chats = ["xylophone", "harpsichord"], []
    for word in words:
        with tenuto.Engine(old) as before, tenuto.Engine(new) as after:
            replies = [say(chat := before.session(), word * 200)]
            chat = after.session(messages=chat.messages)
            chats.append((replies + [say(chat, word) for _ in range(2)], chat.messages))

    def work(done, acknowledge):
        before = tenuto.Engine(old, store=folder, memory="2MiB")
        after = tenuto.Engine(new, store=folder, memory="2MiB", store_cache=False, migrate=True)
        os.write(acknowledge, b".")
        while True:
            number, step = divmod(done, 4)
            word, (replies, _) = words[number % 2], chats[number % 2]
            if step == 3:
                after.erase(str(number))
            else:
                chat = (after if step else before).session(str(number))
                assert say(chat, word if step else word * 200) == replies[step]
            os.write(acknowledge, b".")
            done += 1

    done = 0
    for _ in range(int(count)):
        done += kill_midway(partial(work, done), moments, nullcontext())
        number, step = divmod(done, 4)
        assert not files_mentioning(words[(number - 1) % 2].encode(), folder)
        assert not any(verdict.problems for verdict in inspection.verify(Store(folder)))
        with tenuto.Engine(new, store=folder) as engine:
            if not engine.sessions():
                assert step in (0, 3)
                continue
            chat = engine.session(str(number), create=False)
            assert chat.turns - step in (0, 1)
            assert chat.messages == chats[number % 2][1][: 2 * chat.turns]
            done += chat.turns - step
    return done


def never_closes(location):
    never_closes.engine = tenuto.Engine(Hybrid(), store=location, durability="suspend")
    for seed in range(2):
        never_closes.engine.session("a").send(seed)


def forks_and_exits():
    with tenuto.Engine(Hybrid()) as engine:
        session = engine.session("a")
        session.send(1)
        session.suspend()
        if not (child := os.fork()):
            sys.exit(0)
        os.waitpid(child, 0)
        session.send(2)
        return session.turns


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
