"""An endless chat under a window: its perplexity, memory and time a turn, far past the context.

The user quotes a passage of prose and the assistant is made to say how it goes on. The same reply
is scored in a new session with no window, which computes the kept messages afresh. Those are
whole messages and the new one, so it sees somewhat more than the stream does.
"""

import argparse
import math
import statistics
import time
from collections import deque
from pathlib import Path
from pydoc_data.topics import topics

import tenuto
from tenuto.api import load_model
from tenuto.kernels.runner import HostDecoder

ASKED, ANSWERED = 96, 24


class Forced(HostDecoder):
    """A decoder whose choices follow a script. Its scores are the model's own."""

    def __init__(self, decoder):
        self._decoder, self.script = decoder, deque()

    def __getattr__(self, name):
        return getattr(self._decoder, name)

    def step(self, arenas, segments):
        results = self._decoder.step(arenas, segments)
        return [x._replace(best=self.script.popleft()) if self.script else x for x in results]


def python_reference():
    """The paragraphs of the language reference that come with Python, less code and tables."""
    blocks = (block for text in topics.values() for block in text.split("\n\n"))
    prose = (" ".join(b.split()) for b in blocks if b[:1].isupper() and len(b) > 200)
    return "\n\n".join(dict.fromkeys(prose))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument(
        "--turns", type=int, default=96, help="under 80, the rewind history is still filling"
    )
    parser.add_argument("--text", type=Path, help="prose to use, in place of Python's reference")
    arguments = parser.parse_args()

    model = load_model(arguments.model)
    model.decoder = Forced(model.decoder)
    prose = arguments.text.read_text() if arguments.text else python_reference()
    tokens, quarter = model.tokenizer.encode(prose), arguments.turns // 4
    if len(tokens) < arguments.turns * (ASKED + ANSWERED):
        parser.error(f"the text has only {len(tokens)} tokens; give a longer one, or fewer turns")

    def take_turn(session, turn):
        at = turn * (ASKED + ANSWERED) + ASKED
        model.decoder.script = deque(tokens[at : at + ANSWERED])
        passage = model.tokenizer.decode(tokens[at - ASKED : at])
        return session.send(passage, temperature=0, max_tokens=ANSWERED, ignore_eos=True)

    seconds, memory, streamed, afresh = [], [], [], []
    with tenuto.Engine(model) as engine, tenuto.Engine(model, prefix_cache=False) as other:
        chat = engine.session(window=arguments.window)
        for turn in range(arguments.turns):
            kept, began = chat.messages, time.perf_counter()
            reply = take_turn(chat, turn)
            seconds.append(time.perf_counter() - began)
            memory.append(engine.stats().resident_bytes + engine.stats().cached_bytes)
            if turn >= arguments.turns - quarter:
                streamed += reply.logprobs
                with other.session(messages=kept) as fresh:
                    afresh += take_turn(fresh, turn).logprobs

    length = reply.usage.prompt_tokens
    print(
        f"{length} tokens: {length / arguments.window:.0f} windows of {arguments.window},", end=""
    )
    print(f" {length / model.max_context:.1f} contexts; {reply.dropped_tokens} dropped")
    ours, theirs = (math.exp(-statistics.mean(each)) for each in (streamed, afresh))
    print(f"perplexity of the last {len(streamed)} reply tokens")
    print(f"  stream {ours:.2f}, computed afresh {theirs:.2f}: {ours / theirs:.3f}x")
    print("second quarter of the turns, and last")
    for name, values, unit in (("MiB held", memory, 2**-20), ("ms a turn", seconds, 1e3)):
        early, late = (
            statistics.median(v) for v in (values[quarter : 2 * quarter], values[-quarter:])
        )
        print(f"  {name}: {early * unit:.1f}, {late * unit:.1f}: {late / early:.2f}x")


if __name__ == "__main__":
    main()
