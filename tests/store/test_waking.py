import asyncio
import time

import tenuto
from tests.engine.support import GREEDY, PAGE, bits, cold
from tests.store.chats import store_of
from tests.store.support import watch


def test_two_sessions_that_each_need_most_of_the_pool_wake_amid_short_turns(tiny_model, folder):
    """The disk is slow, and the short turns stop only once both have been answered."""
    texts, short_turns = ["a" * 330, "b" * 330], 0

    def slowly(name, arguments, operation):
        time.sleep(0.002)
        return operation()

    async def flow(engine, waking):
        nonlocal short_turns
        while not waking.done():
            short_turns += 1
            assert short_turns < 1000, "the woken sessions are starving"
            async with await engine.session() as chat:
                await chat.send(str(short_turns), **GREEDY)

    async def main():
        async with tenuto.AsyncEngine(tiny_model, store=folder, memory=20 * PAGE) as engine:
            chats = [await engine.session(text[0]) for text in texts]
            for chat, text in zip(chats, texts, strict=True):
                await chat.send(text, **GREEDY)
                assert chat.nbytes >= 12 * PAGE
                await chat.suspend()
            watch(store_of(engine._engine), slowly)
            waking = asyncio.gather(*(chat.send("More", **GREEDY) for chat in chats))
            await asyncio.gather(*(flow(engine, waking) for _ in range(3)))
            return await waking

    for reply, text in zip(asyncio.run(main()), texts, strict=True):
        assert bits(reply) == cold(tiny_model, [text, "More"])[1]
        assert reply.usage.cached_tokens > len(text)
