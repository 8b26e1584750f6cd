"""A model's weights on a GPU, and the runners over them."""

from collections.abc import Sequence
from weakref import WeakValueDictionary

import torch
import triton

from tenuto.errors import InvalidInput
from tenuto.kernels.architecture import Architecture
from tenuto.kernels.batch import Carrying, Lora, check_lora
from tenuto.kernels.cuda.graphs import Passes
from tenuto.kernels.cuda.lora import DeviceAdapter
from tenuto.kernels.cuda.network import Cache, Network
from tenuto.kernels.cuda.runner import CudaRunner
from tenuto.kernels.roles import ReadStored, ReadWeight
from tenuto.memory.devices import main_stream
from tenuto.memory.layout import BaseArena
from tenuto.memory.slab import DeviceArena, device_arenas

VERSION = 2
"""Of the arithmetic here. Stored prefixes are reused only where it agrees."""


class CudaDecoder:
    """A token's bits depend on the tokens that it sees, and never on the batch or the slicing."""

    def __init__(
        self,
        shape: Architecture,
        read: ReadWeight,
        kv_dtype: torch.dtype,
        device: torch.device,
        *,
        stored: ReadStored | None = None,
        graphs: bool = True,
    ) -> None:
        gpu = torch.cuda.get_device_properties(device)
        if gpu.major < 8:
            raise InvalidInput(
                f"{gpu.name} has compute capability {gpu.major}.{gpu.minor}, but the kernels need "
                '8.0 or later; use device="cpu"'
            )
        self.cache_groups = shape.cache_groups(kv_dtype)
        self.carrying = Carrying.of(shape)
        self.max_context = shape.max_context
        self.vocab_size = shape.vocab_size
        self.arithmetic = f"cuda/{VERSION}/{gpu.name}/{torch.__version__}/{triton.__version__}"
        self.device = str(device)
        self._shape, self._device, self._graphs = shape, device, graphs
        self._runners: WeakValueDictionary[BaseArena, CudaRunner] = WeakValueDictionary()
        with main_stream(device):
            self._network = Network(shape, read, stored or read, kv_dtype, device)
            self._compile()

    def adapter(self, lora: Lora, scale: float) -> DeviceAdapter:
        check_lora(lora, self._shape)
        with main_stream(self._device):
            return self._network.projections.adapter(lora, scale)

    def runner(self, arenas: Sequence[BaseArena]) -> CudaRunner:
        if runner := self._runners.get(arenas[0]):
            return runner
        mine = [a for a in arenas if isinstance(a, DeviceArena) and a.slab.device == self._device]
        if tuple(arena.group for arena in mine) != self.cache_groups:
            raise InvalidInput(f"this decoder needs {self.cache_groups} on {self.device}")
        try:
            runner = CudaRunner(self._network, mine, graphs=self._graphs)
        except torch.OutOfMemoryError as error:
            raise InvalidInput(
                f"{self.device} has no room left for a step's activations; lower `memory`"
            ) from error
        self._runners[arenas[0]] = runner
        return runner

    def _compile(self) -> None:
        """Build every kernel and graph now, so that "auto" can still take the CPU if one fails."""
        groups = self.cache_groups
        arenas = device_arenas(groups, sum(group.page_bytes for group in groups), self._device)
        caches = [Cache(arena.slab.data, arena.device_slots()) for arena in arenas]
        # The first capture leaves tensors in PyTorch's generator, which later ones write to.
        with torch.inference_mode(False):
            Passes(self._network, caches, graphs=self._graphs)
