"""Seeded conversations of about a given number of tokens."""

import random

Messages = list[dict[str, str]]

# Common words, so that a word or a punctuation mark is about one token for any tokenizer.
WORDS = {
    "who": "teacher farmer doctor pilot student driver artist nurse captain writer judge chef",
    "did": "found moved painted checked opened sold measured cleaned ordered repaired lost drew",
    "kind": "old small heavy green broken quiet new narrow bright wooden empty strange",
    "thing": "boat map engine letter garden clock table camera bridge box window machine",
    "place": "river station market school harbor library hill factory village museum farm coast",
    "time": "morning evening winter summer storm meeting holiday night spring festival",
}
FACTS = (
    "The {who} {did} the {kind} {thing} near the {place}.",
    "During the {time}, our {who} {did} one {kind} {thing}.",
    "Nobody at the {place} knew that the {thing} was so {kind}.",
    "After the {time}, the {who} walked to the {place} and {did} the {thing}.",
    "It was the {who} who {did} the {thing} before the {time}.",
)
QUESTIONS = (
    "Explain why the {who} {did} the {thing}.",
    "Tell me a story about the {kind} {place}.",
    "What should the {who} do with the {thing}?",
    "Describe the {place} during the {time} in detail.",
)


def sentence(rng: random.Random, forms: tuple[str, ...]) -> str:
    return rng.choice(forms).format(**{k: rng.choice(v.split()) for k, v in WORDS.items()})


def prose(rng: random.Random, tokens: int) -> str:
    text = ""
    while len(text.split()) + text.count(".") + text.count(",") < tokens - 6:
        text += sentence(rng, FACTS) + " "
    return text


def system(rng: random.Random, tokens: int = 0) -> Messages:
    """Open a conversation, with a number first so that no other one shares its prefix."""
    text = f"{rng.randrange(10**6):06} is this case. {prose(rng, tokens - 15)}"
    return [{"role": "system", "content": text.strip()}]


def user(rng: random.Random, tokens: int) -> Messages:
    """One user turn of about `tokens` tokens, chat template included."""
    return [{"role": "user", "content": prose(rng, tokens - 20) + sentence(rng, QUESTIONS)}]


def source_file(rng: random.Random) -> str:
    """About 600 tokens of Python."""
    things, kinds = (rng.sample(WORDS[each].split(), 12) for each in ("thing", "kind"))
    functions = []
    for thing, kind in zip(things, kinds, strict=True):
        functions.append(
            f'def {kind}_{thing}(count):\n    """{sentence(rng, FACTS)}"""\n'
            f"    price = count * {rng.randrange(2, 9999)} + {rng.randrange(2, 9999)}\n"
            f"    return round(price, {rng.randrange(4)})\n"
        )
    return "\n".join(functions)
