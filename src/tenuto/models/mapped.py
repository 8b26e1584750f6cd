"""transformers leaves weights as views of their files, which change when the files do."""

import ctypes
import mmap
from collections import defaultdict

import torch
from torch import Tensor, nn


def detach_from_files(module: nn.Module) -> None:
    """Give the weights memory of their own, holding no more than one tensor twice."""
    views: defaultdict[tuple[int, int], list[Tensor]] = defaultdict(list)
    for tensor in (*module.parameters(), *module.buffers()):
        # What PyTorch has allocated itself, such as a converted weight, can be resized.
        if tensor.device.type == "cpu" and not (storage := tensor.untyped_storage()).resizable():
            # An empty tensor has the address of the one after it.
            views[storage.data_ptr(), storage.nbytes()].append(tensor)
    for tensors in views.values():
        mapped = tensors[0].untyped_storage()
        own = mapped.clone()
        for tensor in tensors:
            place = tensor.storage_offset(), tensor.shape, tensor.stride()
            tensor.data = tensor.new_empty(0).set_(own, *place)
        # Releasing wipes memory that is not a file's, and a buffer may be a view of any array.
        if isinstance(tensors[0], nn.Parameter):
            _release(mapped)


def _release(storage: torch.UntypedStorage) -> None:
    """A file stays mapped, and what was read of it resident, until its last tensor goes."""
    start = storage.data_ptr() + -storage.data_ptr() % mmap.PAGESIZE
    pages = (storage.data_ptr() + storage.nbytes() - start) // mmap.PAGESIZE
    if pages > 0:
        size = ctypes.c_size_t(pages * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, mmap.MADV_DONTNEED)
