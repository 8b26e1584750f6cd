"""A session with no template. Its truth is its token ids, kept as they were sampled."""

from __future__ import annotations

from array import array
from functools import partial

from tenuto.errors import InvalidInput
from tenuto.models.chat.dialects.description import Stage
from tenuto.models.chat.dialects.parser import ReplyParser
from tenuto.models.chat.prompts import Encoded
from tenuto.models.chat.reply import Audience
from tenuto.models.chat.token_turn import TokenTurn, beside_steps
from tenuto.ops.model import Turn
from tenuto.ops.reply import Reply


class RawTurn(TokenTurn):
    def prompt(self) -> Turn[array[int]]:
        given, options = self.request.raw, self.options
        if (given is None and self.request.messages) or options.instructions or self.tools:
            raise InvalidInput("a raw session takes text or token ids, and no messages or tools")
        if options.reasoning_effort or options.chat_template_kwargs:
            raise InvalidInput(
                "a raw session has no template; leave out reasoning_effort and chat_template_kwargs"
            )
        if options.truncate_to or options.label:
            raise InvalidInput("a raw session has no messages; leave out truncate_to and label")
        if isinstance(given, str):
            encode = partial(self.model.encode_text, given, opens=not self.held)
            given = yield from beside_steps(encode, len(given))
        return self.held + (given or array("q"))

    def reply(self, audience: Audience) -> Turn[Reply]:
        sequence = self._sequence((yield from self.prompt()))
        if not sequence.tokens:
            raise InvalidInput("there is nothing to go on from; send text or token ids")
        model = self.model
        parser = ReplyParser(model.no_marks, Stage.ANSWER, [], self.options.stop, goes_on=True)
        ends = model.tokenizer.end_tokens
        work, reply = yield from self._generate(sequence, audience, parser, ends)
        tokens = sequence.tokens + array("q", reply.token_ids)
        # The next turn may add nothing, and then needs the last token's row anew.
        work.close(len(tokens) - 1 if reply.token_ids else len(tokens))
        self._commit_tokens(Encoded(tokens))
        return reply
