"""The host's side of a step on a GPU: one copy up, one launch, and a small copy down.

Nothing here waits but `collect`, and that only for its own step.
"""

from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from tenuto.errors import InvalidInput, TenutoError
from tenuto.kernels.batch import Segment
from tenuto.kernels.cuda.graphs import Pass, Passes, sizes_for
from tenuto.kernels.cuda.launch import programs
from tenuto.kernels.cuda.network import Cache, Network
from tenuto.kernels.cuda.plan import HEAD_ROWS, Plan
from tenuto.kernels.cuda.planner import Batch
from tenuto.kernels.cuda.sampler import DeviceSampler
from tenuto.kernels.runner import Output
from tenuto.kernels.sampling import Mask, SamplingParams
from tenuto.memory.devices import download, main_stream, upload
from tenuto.memory.slab import DeviceArena


class CudaRunner:
    overlaps = True

    def __init__(self, network: Network, arenas: Sequence[DeviceArena], *, graphs: bool) -> None:
        self._network, self._arenas, self._graphs = network, arenas, graphs
        self.device = network.device
        self.steps = 0
        with main_stream(self.device):
            self._passes()

    def sampler(self, params: SamplingParams, prompt: Sequence[int]) -> DeviceSampler:
        with main_stream(self.device):
            return DeviceSampler(params, prompt, self._network.shape.vocab_size, self.device)

    def forward(self, segments: Sequence[Segment]) -> "CudaStep":
        network, arenas = self._network, self._arenas
        batch = Batch(segments, network.shape, arenas)
        _check_targets(segments, batch, network.shape.vocab_size)
        sizes = sizes_for(batch.needs)
        staged = torch.empty(Plan.length(sizes, len(arenas)), dtype=torch.int32, pin_memory=True)
        plan = Plan.within(staged.numpy(), sizes, len(arenas))
        with main_stream(self.device) as stream:
            for sampler in batch.columns.sampler:
                if sampler is not None and sampler.counts:
                    sampler.reserve()
            address = 0
            if batch.embeddings:
                given = upload(np.concatenate(batch.embeddings, dtype=np.float32), self.device)
                address = given.data_ptr()
            blocks = [each.blocks(sizes.tokens) for each in network.attentions]
            written = batch.fill(plan, blocks, address)
            for arena in arenas:
                arena.device_slots()
            current = self._passes()[sizes]
            used = len(staged) - sizes.pages + int(plan.groups[-1].page_count[0])
            current.array[:used].copy_(staged[:used], non_blocking=True)
            self.steps += 1
            current.run()
            step = CudaStep(self, current, batch)
            event = stream.record_event()
            for arena, pages in zip(arenas, written, strict=True):
                arena.written[pages] = event
        return step

    def _passes(self) -> Passes:
        """They hold the slabs' addresses, so they live in the slabs, and go with any of them."""
        users = [arena.slab.users for arena in self._arenas]
        if not all(self._network in each for each in users):
            for each in users:
                each.pop(self._network, None)
            # Their tensors outlive the step, so they must not take on the caller's inference mode.
            with torch.inference_mode(False):
                caches = [Cache(arena.slab.data, arena.device_slots()) for arena in self._arenas]
                made = Passes(self._network, caches, graphs=self._graphs)
            for each in users:
                each[self._network] = made
        passes: Passes = users[0][self._network]
        return passes


class CudaStep:
    """Its results go to pinned memory of its own, so it may be collected at any time."""

    def __init__(self, runner: CudaRunner, current: Pass, batch: Batch) -> None:
        self._runner, self._number, self._columns = runner, runner.steps, batch.columns
        self._ends: list[int] = np.cumsum(batch.wanted).tolist()
        self._rows: dict[int, tuple[Tensor, Tensor]] = {}
        self._ranks: list[int] = batch.ranks.tolist()
        self._awaiting_masks: Pass | None = current
        if not any(self._columns.masked):
            self._finish(current, None)

    def sample(self, masks: Mapping[int, Mask]) -> None:
        if (current := self._awaiting_masks) is None:
            return
        if self._number != self._runner.steps:
            raise TenutoError("a step with masks must be sampled before the next one begins")
        chosen = [masks[number] for number in np.flatnonzero(self._columns.masked).tolist()]
        words = np.zeros((len(chosen), programs(current.logits.shape[1], 32)), np.uint32)
        for row, mask in zip(words, chosen, strict=True):
            row[: len(mask)] = mask[: len(row)]
        with main_stream(self._runner.device):
            self._finish(current, upload(words.view(np.int32), self._runner.device))

    def collect(self) -> Sequence[Output | None]:
        self._done.synchronize()
        columns, picks = self._columns, self._picks.numpy()
        tokens, logprobs = _unpacked(picks)
        outputs: list[Output | None] = []
        for end, wanted, sampler, targets, ranks in zip(
            self._ends, columns.wanted, columns.sampler, columns.targets, self._ranks, strict=True
        ):
            if not wanted:
                outputs.append(None)
            elif sampler is None:
                rows = range(end - wanted, end)[: len(targets)]
                ranked = [self._likeliest(row, ranks) for row in rows] if ranks else ()
                outputs.append(Output(targets, logprobs[rows.start : rows.stop], ranked=ranked))
            else:
                top = self._likeliest(end - 1, ranks) if ranks else ()
                outputs.append(Output((tokens[end - 1],), (logprobs[end - 1],), top))
        for number, (logits, hidden) in self._rows.items():
            if output := outputs[number]:
                # Copies, so that whoever keeps them keeps no pinned memory.
                copies = logits.numpy().copy(), hidden.numpy().copy()
                outputs[number] = output._replace(logits=copies[0], hidden=copies[1])
        return outputs

    def _likeliest(self, row: int, ranks: int) -> list[tuple[int, float]]:
        """They are garbage where the row's logprob is NaN."""
        return list(zip(*_unpacked(self._tops.numpy()[row, :ranks]), strict=True))

    def _finish(self, current: Pass, masks: Tensor | None) -> None:
        """Queue what the first launch left to do, and the copies to the host."""
        columns, count = self._columns, self._ends[-1]
        kept = np.flatnonzero(columns.keeps_rows).tolist() if any(columns.keeps_rows) else []
        for tile in range(programs(count, HEAD_ROWS)):
            if tile:
                current.score(tile)
            if masks is not None:
                current.choose(tile, masks)
            for number in kept:
                row = self._ends[number] - 1
                if columns.wanted[number] and row // HEAD_ROWS == tile:
                    logits, hidden = current.logits[row % HEAD_ROWS], current.hidden[row].float()
                    self._rows[number] = download(logits), download(hidden)
        self._picks = download(current.picks[:count])
        if most := max(self._ranks):
            self._tops = download(current.tops[:count, :most].contiguous())
        self._done = torch.cuda.current_stream().record_event()
        self._awaiting_masks = None


def _unpacked(pairs: np.ndarray) -> tuple[list[int], list[float]]:
    return pairs[:, 0].tolist(), pairs.view(np.float32)[:, 1].tolist()


def _check_targets(segments: Sequence[Segment], batch: Batch, vocab: int) -> None:
    if not (targets := list(chain.from_iterable(batch.columns.targets))):
        return
    is_whole = all(len(segment.targets) in (0, segment.wanted) for segment in segments)
    if not (is_whole and min(targets) >= 0 and max(targets) < vocab):
        raise InvalidInput(f"each wanted row needs one target, from 0 to {vocab - 1}")
