"""Makes room for turns: by spilling in the background, and failing that by preempting."""

from bisect import insort
from collections.abc import Callable, Iterable
from functools import partial

from tenuto.engine.scheduling.admission import Admission
from tenuto.engine.scheduling.jobs import Jobs
from tenuto.engine.scheduling.plan import Free, Plan, by_rank, in_order_of_loss
from tenuto.engine.scheduling.task import Task, Wake
from tenuto.engine.stats import Counters
from tenuto.memory.budget import Budget
from tenuto.ops.work import BackgroundJob, Work

MARGIN_SHARE = 32
LARGEST_MARGIN = 256 * 2**20

Spill = Callable[[int], int | None]
"""Frees memory until this much is available. If it cannot, it gives what was resident then."""


class Room:
    def __init__(
        self, budget: Budget, admission: Admission, jobs: Jobs, counters: Counters
    ) -> None:
        self.blocked: list[Task] = []
        """Turns that wait for memory, by rank."""
        self.holders: set[Task] = set()
        """Turns that may have something to give up."""
        self.spill: Spill = lambda nbytes: budget.resident
        self.last_spill: Spill = self.spill
        """It also waits for the calls that hold state outside any turn, such as a fork."""
        self.is_short: Callable[[int], bool] = lambda nbytes: nbytes > budget.available
        """Whether allocating this much would mean writing something out."""
        self.on_failure: Callable[[Task, BaseException], None] = Task.end
        self._budget, self._admission = budget, admission
        self._jobs, self._counters = jobs, counters
        self._margin = min(budget.limit // MARGIN_SHARE, LARGEST_MARGIN)
        self._loading: dict[Task, tuple[Wake, int]] = {}
        self._promised = 0
        """To the sessions that are loading."""
        self._is_spilling = False
        self._releases = 0
        """How often a turn has let go of its session, which a spill may then take."""
        self._exhausted_at: int | None = None
        """What was resident when a spill found nothing more, if no session was let go since."""
        self._just_exhausted = self._may_preempt = self._has_preempted = False
        self._was_last_spill = False

    def free(self, tokens: int) -> Free[Task]:
        if not self.blocked:
            return Free(tokens, self._budget.available - self._promised)
        # What has been loaded is counted twice, which must not cost anyone their memory.
        for task, (wake, _) in list(self._loading.items()):
            self.promise(task, wake)
        self._may_preempt = self._just_exhausted or self._exhausted_at == self._budget.resident
        self._just_exhausted = False
        holders = self.holders if self._may_preempt else ()
        return Free(tokens, self._budget.available - self._promised, holders)

    def promise(self, task: Task, wake: Wake | None) -> None:
        """Set aside what a turn's session needs to load, or with None no more."""
        self._promised -= self._loading.pop(task, (None, 0))[1]
        if wake:
            self._loading[task] = wake, (nbytes := wake.bytes_needed())
            self._promised += nbytes

    def block(self, task: Task) -> None:
        insort(self.blocked, task, key=by_rank)

    def unblock(self) -> list[Task]:
        """The first blocked turn, to ask again, and those after it while there is room for all."""
        room, count = self._budget.available - self._promised, 0
        while count < len(self.blocked) and (room := room - self.blocked[count].bytes_needed) >= 0:
            count += 1
        tasks, self.blocked[: max(count, 1)] = self.blocked[: max(count, 1)], []
        return tasks

    def was_cleared_for(self, task: Task) -> bool:
        """Whether a preemption has just made the room that this turn needs."""
        has_preempted, self._has_preempted = self._has_preempted, False
        return has_preempted and task.bytes_needed <= self._budget.available - self._promised

    def forget(self, task: Task) -> None:
        self.holders.discard(task)
        if task in self.blocked:
            self.blocked.remove(task)
        self._released()

    def keep_margin(self) -> None:
        """Spill ahead of need, so that running turns seldom wait."""
        if self._exhausted_at is None and self.is_short(self._margin):
            self._start_spill(0)

    def write_ahead(self, task: Task) -> BackgroundJob | None:
        """A step would drop the prefixes that it pushes out, so all but a decode wait for them."""
        nbytes = task.bytes_needed
        if task.cost <= 1 or task.wrote_ahead or nbytes > self._budget.available:
            return None
        task.wrote_ahead = self.is_short(nbytes)
        return BackgroundJob(partial(self.spill, nbytes)) if task.wrote_ahead else None

    def make(self, plan: Plan[Task]) -> bool:
        """Move towards room for the first blocked turn. True if it should ask again at once."""
        if not self._lack() or self._preempt(plan.preempt):
            return True
        wanted = self._budget.available + plan.bytes_wanted
        if not self._may_preempt or self._exhausted_at != self._budget.resident:
            if wanted <= self._budget.limit or not self._loading:
                self._start_spill(wanted)
            return False
        is_stuck = len(self.blocked) == len(self._admission.moving)
        if not is_stuck or self._is_spilling or self._loading:
            return False
        if not self._was_last_spill:
            self._start_spill(wanted, is_last=True)
            return False
        self._break_deadlock()
        return True

    def preempt_for(self, task: Task | None) -> bool:
        """Take one thing for a turn that is allocating, its own last; or else from a paused one."""
        others = [each for each in self.holders if task or each.paused]
        victims = [each for each in in_order_of_loss(others) if each is not task]
        if any(map(self._take_from, victims)):
            return True
        return task is not None and task.awaiting is None and self._take_from(task, own=True)

    def _lack(self) -> bool:
        awaiting = self.blocked[0].awaiting
        assert isinstance(awaiting, Work | Wake)
        # What others let go of changes the need: it saves a copy, or is more to load.
        return awaiting.bytes_needed() > self._budget.available - self._promised

    def _preempt(self, victims: Iterable[Task]) -> bool:
        preempted, releases = False, self._releases
        for victim in victims:
            # A session that its turn has let go of is spilled before more work is lost.
            while releases == self._releases and self._lack() and self._take_from(victim):
                preempted = self._has_preempted = True
        return preempted

    def _take_from(self, task: Task, own: bool = False) -> bool:
        if task.in_job or (task.running and not own):
            return False
        pinned = task.pins_session
        if not task.preempt():
            self.holders.discard(task)
            return False
        self._counters.preemptions += 1
        self._admission.protect(task)
        if pinned and not task.pins_session:
            self._released()
        return True

    def _released(self) -> None:
        self._releases += 1
        self._exhausted_at, self._just_exhausted = None, False

    def _start_spill(self, nbytes: int, *, is_last: bool = False) -> None:
        if not self._is_spilling:
            self._is_spilling, self._was_last_spill = True, is_last
            # Twice the margin, so that one spill serves many steps.
            spill = partial(self.last_spill if is_last else self.spill, nbytes + 2 * self._margin)
            self._jobs.start(self._jobs.spills, spill, partial(self._spilled, self._releases))

    def _spilled(self, releases: int, resident: int | None, error: BaseException | None) -> None:
        self._is_spilling = False
        self._was_last_spill &= resident is not None
        if error and self.blocked and self._lack():
            self.on_failure(self.blocked.pop(0), error)
        elif error:
            self._exhausted_at = -1  # The margin waits, but a blocked turn tries again.
        elif releases == self._releases and resident is not None:
            self._exhausted_at, self._just_exhausted = resident, bool(self.blocked)

    def _break_deadlock(self) -> None:
        """Every turn waits for memory that no spill, preemption or commit will free."""
        task, self._was_last_spill = self.blocked.pop(0), False
        work = task.awaiting
        assert isinstance(work, Work | Wake)
        # If later turns hold what cannot be preempted, they may finish once they go first.
        if (isinstance(work, Work) and work.start_over()) or (
            self.blocked and self._admission.demote(task)
        ):
            self._released()
            self.block(task)
        else:
            self.on_failure(task, self._budget.refusal(work.bytes_needed()))
