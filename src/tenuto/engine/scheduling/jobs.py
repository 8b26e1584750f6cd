"""Background jobs: slow work that runs beside the steps, and reports to the next one."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from tenuto.engine.scheduling.task import drop_locals
from tenuto.engine.scheduling.workers import Workers

Report = Callable[[Any, BaseException | None], None]
"""Gets a job's result or error, inside a step."""


class Jobs:
    def __init__(self) -> None:
        # A model's jobs mostly compute, and each that does slows the steps' share of Python.
        self.model = Workers("job", width=4, limit=32)
        # Each of these has buffers outside the budget, and a stalled store would stall any more.
        self.store = Workers("store", width=4, limit=4)
        self.spills = Workers("spill", width=1, limit=1)
        self.commits = Workers("commit", width=64)
        self.for_store = self.store, self.spills, self.commits
        self.mail: deque[Callable[[], None]] = deque()
        """What other threads have left for the next step to do."""
        self.on_mail: Callable[[], None] = lambda: None

    @property
    def has_this_thread(self) -> bool:
        return any(each.has_this_thread for each in (self.model, self.store, self.spills))

    def post(self, action: Callable[[], None]) -> None:
        self.mail.append(action)
        self.on_mail()

    def poke(self) -> None:
        """Ask for a step, with nothing to say to it."""
        self.on_mail()

    def start(self, workers: Workers, function: Callable[[], Any], report: Report) -> None:
        workers.submit(partial(self._run, function, report))

    def _run(self, function: Callable[[], Any], report: Report) -> None:
        try:
            self.mail.append(partial(report, function(), None))
        except BaseException as error:
            drop_locals(error)
            self.mail.append(partial(report, None, error))
        self.on_mail()
