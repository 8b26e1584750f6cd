import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tenuto import Engine, InvalidInput, NotFound
from tests.engine.support import PAGE, assert_empty, bits, watched

OPTIONS = {"temperature": 0, "max_tokens": 5, "ignore_eos": True}
KEEP_TURNS = 3
picks = st.integers(0, 100)
texts = st.sampled_from(["a", "ab", "a" * 40, "a" * 39 + "b"])
has_chats = precondition(lambda self: self.chats)


class Chats(RuleBasedStateMachine):
    """The model of a session is its messages, and the oldest turn that it can go back to."""

    def __init__(self, model, memory):
        super().__init__()
        self.engine = Engine(watched(model, step_tokens=48), memory=memory, keep_turns=KEEP_TURNS)
        self.oracle = Engine(model, prefix_cache=False, memory="16MiB")
        self.chats = {}

    def pick(self, number):
        return list(self.chats)[number % len(self.chats)]

    @rule()
    def create(self):
        self.chats[self.engine.session()] = [], 0

    @has_chats
    @rule(turns=st.lists(st.tuples(picks, texts), min_size=1, max_size=4))
    def send(self, turns):
        turns = {self.pick(number): text for number, text in turns}
        turns = [(chat, text) for chat, text in turns.items() if chat.turns < 7]
        for (chat, text), reply in zip(turns, self.engine.send_all(turns, **OPTIONS), strict=True):
            messages, oldest = self.chats[chat]
            assert bits(reply) == bits(self.oracle.session(messages=messages).send(text, **OPTIONS))
            said = [{"role": "user", "content": text}, {"role": "assistant", "content": reply.text}]
            self.chats[chat] = messages + said, max(oldest, chat.turns - KEEP_TURNS)

    @has_chats
    @rule(number=picks, text=texts, steps=st.integers(0, 4))
    def fail(self, number, text, steps):
        self.engine.model.decoder.fail_after(steps)
        with pytest.raises(RuntimeError, match="injected"):
            self.pick(number).send(text, **OPTIONS)
        self.engine.model.decoder.heal()

    @has_chats
    @rule(number=picks, back=st.integers(0, 2))
    def fork(self, number, back):
        messages, oldest = self.chats[chat := self.pick(number)]
        at = max(chat.turns - back, oldest)
        self.chats[chat.fork(at=at)] = messages[: 2 * at], oldest

    @has_chats
    @rule(number=picks, back=st.integers(0, 4))
    def rewind(self, number, back):
        messages, oldest = self.chats[chat := self.pick(number)]
        if (to := chat.turns - back) < oldest:
            with pytest.raises(InvalidInput):
                chat.rewind(back)
        else:
            chat.rewind(back)
            self.chats[chat] = messages[: 2 * to], oldest

    @has_chats
    @rule(number=picks)
    def suspend(self, number):
        self.pick(number).suspend()

    @has_chats
    @rule(number=picks)
    def delete(self, number):
        (chat := self.pick(number)).delete()
        del self.chats[chat]
        with pytest.raises(NotFound):
            chat.send("a")

    @invariant()
    def agrees_with_the_model(self):
        self.engine._runtime.pool.audit()
        for chat, (messages, _) in self.chats.items():
            assert (chat.messages, chat.turns) == (messages, len(messages) // 2)

    def teardown(self):
        for chat in self.chats:
            chat.delete()
        assert_empty(self.engine)
        self.engine.close()
        self.oracle.close()


@pytest.mark.parametrize("memory", ["16MiB", 26 * PAGE], ids=["roomy", "tight"])
def test_sessions_follow_their_model_and_leak_no_page(tiny_model, memory):
    run_state_machine_as_test(
        lambda: Chats(tiny_model, memory),
        settings=settings(max_examples=40, stateful_step_count=30),
    )
