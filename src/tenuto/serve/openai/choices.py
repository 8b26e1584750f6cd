"""What chat and text completions share: several choices at once, and one count for them all."""

import asyncio
import secrets
import time
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

from starlette.responses import Response

from tenuto.ops.reply import Reply
from tenuto.serve.http.errors import Json, to_json
from tenuto.serve.http.events import DONE, event
from tenuto.serve.openai.bodies import OpenAIBody

MAX_CHOICES = 128

Result = TypeVar("Result")


def new_head(prefix: str, kind: str, model: str) -> dict[str, Any]:
    id = f"{prefix}-{secrets.token_hex(12)}"
    return {"id": id, "object": kind, "created": int(time.time()), "model": model}


def of_choice(arguments: dict[str, Any], number: int) -> dict[str, Any]:
    return arguments | {"seed": arguments["seed"] + number} if "seed" in arguments else arguments


async def together(choices: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """If one fails, the others are cancelled."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = list(map(group.create_task, choices))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


def whole_answer(head: dict[str, Any], choices: list[str], usage: dict[str, Any]) -> Response:
    """Encoding holds the interpreter's lock, so the choices come encoded one by one."""
    rest = to_json(head | {"usage": usage})
    return Response(f'{rest[:-1]},"choices":[{",".join(choices)}]}}', media_type=Json.media_type)


def last_events(head: dict[str, Any], body: OpenAIBody, usage: dict[str, Any]) -> str:
    counts = event(head | {"choices": [], "usage": usage})
    return counts + DONE if body.stream_options.include_usage else DONE


def usage_of(replies: list[Reply], n: int) -> dict[str, Any]:
    """A prompt counts once, and as cached only as far as none of its `n` choices computed it."""
    by_prompt = [replies[start : start + n] for start in range(0, len(replies), n)]
    prompt = sum(same[0].usage.prompt_tokens for same in by_prompt)
    cached = sum(min(reply.usage.cached_tokens for reply in same) for same in by_prompt)
    completion = sum(reply.usage.completion_tokens for reply in replies)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
