"""Parts a streamed reply into its thought, its text and its calls."""

from collections.abc import Sequence
from typing import Any

from tenuto.models.chat.dialects.calls import Call, CallParser
from tenuto.models.chat.dialects.description import Stage
from tenuto.models.chat.dialects.markers import Marks
from tenuto.models.chat.dialects.thoughts import ThoughtParser
from tenuto.models.text.detokenize import StopFilter


class ReplyParser:
    """Takes the text of `marks.decode`. A stop string or a call in the thought is only thought.

    If the reply `goes_on` from the prompt's text, its first space is its own.
    """

    def __init__(
        self,
        marks: Marks,
        stage: Stage,
        tools: list[dict[str, Any]],
        stops: Sequence[str],
        *,
        goes_on: bool = False,
    ) -> None:
        self.marks, self.stage, self.goes_on = marks, stage, goes_on
        self._thoughts = ThoughtParser(marks.dialect.thought, stage, goes_on=goes_on)
        self.stops = StopFilter({*stops, *map(marks.mark, stops)}) if stops else None
        self._calls = CallParser(marks.dialect, tools, marks.unmark) if tools else None
        self.hit_stop = False
        self.is_idle = False
        """Whether all further text is the answer, and needs no more than `marks.unmark`."""

    @property
    def calls(self) -> list[Call]:
        """Known after the last text."""
        return self._calls.calls if self._calls else []

    def push(self, text: str, *, last: bool = False, heeds_stops: bool = True) -> tuple[str, str]:
        """The thought and the text that are now safe to show. A stop string makes it the last."""
        thought, text = self._thoughts.push(text, last=last)
        if self.stops and heeds_stops:
            text = self.stops.push(text, last=last)
            self.hit_stop = self.stops.hit
        if self._calls:
            text = self._calls.push(text) + (self._calls.flush() if last or self.hit_stop else "")
        self.is_idle = self._thoughts.is_over and not (self.stops or self._calls)
        return self.marks.unmark(thought), self.marks.unmark(text)
