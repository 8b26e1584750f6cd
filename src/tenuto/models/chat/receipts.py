"""Replies kept by idempotency key. They are state, so they commit and move with their turns."""

from dataclasses import asdict
from typing import Any, NamedTuple, Self

from tenuto.errors import Conflict
from tenuto.identity import digest
from tenuto.models.chat.options import Options
from tenuto.models.chat.state import KEPT_RECEIPTS, ChatState
from tenuto.ops.reply import Reply, Usage

# Any later option is hashed only when it is set, so that stored receipts still match.
_ALWAYS_HASHED = {
    *("max_tokens", "temperature", "top_p", "top_k", "seed", "stop", "ignore_eos", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "cache_salt", "top_logprobs"),
    *("instructions", "tools", "tool_choice", "parallel_tool_calls", "response_format"),
    "idempotency_key",
}
_ADAPTER = {"adapter", "adapter_scale"}


class Receipt(NamedTuple):
    key: str
    request: str
    """A hash of all that was asked."""

    @classmethod
    def of(cls, content: object, options: Options) -> Self | None:
        if options.idempotency_key is None:
            return None
        names = _ALWAYS_HASHED | options.model_fields_set - {"prediction", "priority"}
        if names & _ADAPTER:
            names |= _ADAPTER
        asked = {name: getattr(options, name) for name in names}
        asked["logit_bias"] = sorted(options.logit_bias.items())
        return cls(options.idempotency_key, digest((content, asked)).hex())

    def find(self, state: ChatState) -> Reply | None:
        if _key_id(self.key) in state.spent_keys.view():
            raise Conflict(
                f"the turn with the idempotency key {self.key!r} has run, but only the replies of "
                f"the latest {KEPT_RECEIPTS} are kept; give a new turn a new key"
            )
        for key, request, reply in state.receipts.view():
            if key == self.key and request != self.request:
                raise Conflict(
                    f"the idempotency key {key!r} was used for another request; give each "
                    "turn its own key"
                )
            if key == self.key:
                return stored_reply(reply)
        return None

    def keep(self, state: ChatState, reply: Reply) -> None:
        if len(state.receipts) == KEPT_RECEIPTS:
            spent, (oldest, _, _) = state.spent_keys.ids(), state.receipts.handles()[0].view()
            spent.append(_key_id(oldest))
            state.spent_keys.write(spent, len(spent) - 1, {})
        state.receipts.append([self.key, self.request, asdict(reply)])


def stored_reply(fields: Any) -> Reply:
    return Reply(**fields | {"usage": Usage(**fields["usage"])})


def _key_id(key: str) -> int:
    return int.from_bytes(digest(key)[:8], signed=True)
