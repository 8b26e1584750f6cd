"""Threads that run one compiled function together, a phase at a time.

A phase is a number of tasks. Each thread takes its own contiguous share and then what is left of
the others'. A phase ends when its tasks are done, not when every thread has arrived, so a thread
that has no core holds nobody up unless it is in the middle of a task.
"""

import operator
import os
import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from tenuto.kernels.cpu import emit
from tenuto.kernels.cpu.compiler import IS_ARM, IS_X86, compile_entry, inlined, kernel
from tenuto.kernels.cpu.emit import I32, I64, Value, primitive
from tenuto.kernels.cpu.vectors import address

# A thread's row of the board. Others write the first two, so each has cache lines to itself.
_TICKET, _ALL_DONE, _FIRST_TICKET, _COLUMNS = 0, 16, 32, 48
_SPINS = _YIELDS = 1000
_NAP_MICROSECONDS = 20


class Member(NamedTuple):
    """One thread's place in a team."""

    board: NDArray[np.int64]
    number: int


@primitive(types.int64(types.int64))
def _peek(builder: ir.IRBuilder, counter: Value) -> Value:
    return builder.load_atomic(emit.pointer(builder, counter, I64), "acquire", 8)


@primitive(types.void(types.int64, types.int64))
def _increase(builder: ir.IRBuilder, counter: Value, amount: Value) -> None:
    builder.atomic_rmw("add", emit.pointer(builder, counter, I64), amount, "acq_rel")


@primitive(types.boolean(types.int64, types.int64))
def _advance_from(builder: ir.IRBuilder, counter: Value, seen: Value) -> Value:
    target, following = emit.pointer(builder, counter, I64), builder.add(seen, I64(1))
    return builder.extract_value(builder.cmpxchg(target, seen, following, "monotonic"), 1)


@primitive(types.void())
def _pause(builder: ir.IRBuilder) -> None:
    if IS_X86:
        emit.call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif IS_ARM:
        emit.call(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))


@primitive(types.void())
def _offer_core(builder: ir.IRBuilder) -> None:
    emit.call(builder, "sched_yield", I32)


@primitive(types.void())
def _nap(builder: ir.IRBuilder) -> None:
    emit.call(builder, "usleep", I32, I32(_NAP_MICROSECONDS))


@inlined
def share_of(member: Member, tasks: int) -> int:
    """How many of a phase's tasks each thread begins with."""
    return (tasks + len(member.board) - 1) // len(member.board)


@kernel
def deal(member: Member, tasks: int) -> Iterator[int]:
    """This thread's tasks in the next phase. The loop ends once every thread's are done."""
    board, me = member
    threads, share = len(board), share_of(member, tasks)
    # Tickets count on through the phases, so a thread that is behind can take none by mistake.
    first, taken = board[me, _FIRST_TICKET], 0
    board[me, _FIRST_TICKET] += share
    for turn in range(threads):
        owner = (me + turn) % threads
        counter = address(board, owner, _TICKET)
        ticket = _peek(counter)
        while ticket < first + share:
            if _advance_from(counter, ticket):
                taken += 1
                if owner * share + ticket - first < tasks:
                    yield owner * share + ticket - first
            ticket = _peek(counter)
    done, spins = address(board, 0, _ALL_DONE), 0
    _increase(done, taken)
    while _peek(done) < (first + share) * threads:
        spins += 1
        if spins < _SPINS:
            _pause()
        elif spins < _SPINS + _YIELDS:
            # The last task's thread may be waiting for this core. Sleeping at once would hide
            # that from the system, which would then leave both threads here.
            _offer_core()
        else:
            _nap()


class TeamFunction:
    """A compiled function that every thread of a team runs, given its Member first."""

    def __init__(self, function: Callable[..., None], name: str | None = None) -> None:
        """One function compiled for two sets of types needs a `name` for each."""
        self._function, self._name = function, name
        self._compiled: Callable[..., None] | None = None

    def run(self, threads: int, *arguments: object) -> None:
        """Run it here and on `threads - 1` helpers. Every call must pass the first call's types."""
        board = np.zeros((threads, _COLUMNS), np.int64)
        with _helpers.lock:
            if self._compiled is None:
                self._compiled = compile_entry(
                    self._function, Member(board, 0), *arguments, name=self._name
                )
            own = (Member(board, 0), *arguments)
            try:
                for number in range(1, threads):
                    _helpers.inbox(number).put((self._compiled, Member(board, number), *arguments))
            finally:
                # Even after Ctrl-C: no helper may still be writing once this has returned.
                self._compiled(*own)


class _Helpers:
    """The process's helper threads, which sleep between calls."""

    def __init__(self) -> None:
        self.forget()
        os.register_at_fork(after_in_child=self.forget)

    def forget(self) -> None:
        self.lock = threading.Lock()
        self._inboxes: dict[int, SimpleQueue[tuple[Any, ...]]] = {}

    def inbox(self, number: int) -> SimpleQueue[tuple[Any, ...]]:
        if number not in self._inboxes:
            inbox: SimpleQueue[tuple[Any, ...]] = SimpleQueue()
            threading.Thread(target=_help, args=[inbox], name="tenuto-kernels", daemon=True).start()
            self._inboxes[number] = inbox
        return self._inboxes[number]


def _help(inbox: SimpleQueue[tuple[Any, ...]]) -> None:
    while True:
        operator.call(*inbox.get())


_helpers = _Helpers()
