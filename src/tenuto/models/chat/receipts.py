"""Replies kept by idempotency key. They are state, so they commit and move with their turns."""

from dataclasses import asdict
from typing import Any, NamedTuple, Self

from tenuto.errors import Conflict
from tenuto.identity import digest
from tenuto.models.chat.messages import Message
from tenuto.models.chat.options import Options
from tenuto.ops.reply import Reply, Usage
from tenuto.state import LatentBuffer

KEPT_RECEIPTS = 32


class Receipt(NamedTuple):
    key: str
    request: str
    """A hash of all that was asked."""

    @classmethod
    def of(cls, messages: list[Message], options: Options) -> Self | None:
        if options.idempotency_key is None:
            return None
        asked = vars(options) | {"logit_bias": sorted(options.logit_bias.items())}
        if options.adapter is None and options.adapter_scale is None:
            # Receipts that were stored before these options existed must still match.
            del asked["adapter"], asked["adapter_scale"]
        return cls(options.idempotency_key, digest((messages, asked)).hex())

    def find(self, receipts: LatentBuffer) -> Reply | None:
        for key, request, reply in receipts.view():
            if key == self.key and request != self.request:
                raise Conflict(
                    f"the idempotency key {key!r} was used for another request; give each "
                    "turn its own key"
                )
            if key == self.key:
                return stored_reply(reply)
        return None

    def keep(self, receipts: LatentBuffer, reply: Reply) -> None:
        receipts.append([self.key, self.request, asdict(reply)])


def stored_reply(fields: Any) -> Reply:
    return Reply(**fields | {"usage": Usage(**fields["usage"])})
