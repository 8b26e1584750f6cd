"""Triton's interpreter on the simulator, with what it lacks of a GPU's arithmetic."""

from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from tests.gpu.simulator import launching, simulated_gpu


@contextmanager
def interpreted_gpu():
    """Call it before anything imports the kernels."""
    kernel, builder = interpreter.InterpretedFunction, interpreter.interpreter_builder
    kernel.run = launching(kernel.run)
    builder.options = replace(builder.options, sanitize_overflow=False)  # Most of the time.
    type(builder).create_dot = _dot
    cast = type(builder).cast_impl
    type(builder).cast_impl = lambda self, source, dtype: _cast(cast, self, source, dtype)
    type(builder).create_fp_to_fp = lambda self, source, dtype, _: self.cast_impl(source, dtype)

    # Triton 3.6 converts a loop's bounds in a way that NumPy 2.4 refuses.
    def prepare_tensors(tensor, *rest, prepare=interpreter._patch_lang_tensor):
        prepare(tensor, *rest)
        tensor.__index__ = lambda self: self.handle.data.item()

    interpreter._patch_lang_tensor = prepare_tensors
    _patch_language_once()
    _describe_types_once()
    _type_operands_once()

    # It gives a comparison its operands' type, which a scalar then keeps as it is broadcast.
    def splat_truths(self, kind, scalar):
        is_truth = scalar.data.dtype == bool
        return splat(self, kind, TensorHandle(scalar.data, tl.int1) if is_truth else scalar)

    splat, type(builder).create_splat = type(builder).create_splat, splat_truths
    _shrink_capacities()
    np.seterr(all="ignore")  # Rows that are not in use hold NaN.
    import_module("transformers.modeling_utils")  # It takes stock of torch.cuda on import.
    with simulated_gpu():
        yield


def _patch_language_once():
    """The interpreter does so for every call of a function, which takes most of its time."""
    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once


def _describe_types_once():
    """Triton works out the same few types anew for every operation."""
    blocks, shapes, tensors, dtypes = {}, {}, {}, {}

    def describe_block(self, element, shape, describe=tl.block_type.__init__):
        key = element.name, *getattr(shape, "values", shape)
        if (known := blocks.get(key)) is None:
            describe(self, element, shape)
            known = blocks[key] = vars(self)
        self.__dict__ = known

    def describe_tensor(self, handle, kind, describe=tl.tensor.__init__):
        if (known := tensors.get(kind.name)) is None:
            describe(self, None, kind)
            self.shape = shapes.setdefault(str(self.shape), self.shape)
            known = tensors[kind.name] = vars(self)
        self.__dict__ = known | {"handle": handle}

    def numpy_dtype(kind, find=interpreter._get_np_dtype):
        if (known := dtypes.get(kind.name)) is None:
            known = dtypes[kind.name] = find(kind)
        return known

    tl.block_type.__init__, tl.tensor.__init__ = describe_block, describe_tensor
    tl.block_type.to_ir = lambda self, builder: self
    interpreter._get_np_dtype = numpy_dtype


def _type_operands_once():
    """Triton's own rules type each pair of operands, the first time. NumPy broadcasts them."""
    semantic, pairs = type(interpreter.interpreter_semantic), {}

    def name(operand):
        return operand.type.name if type(operand) is tl.tensor else repr(operand)

    def retyped(self, operand, model):
        if type(operand) is not tl.tensor:
            return model
        if operand.dtype.name != model.dtype.name:
            operand = self.cast(operand, model.dtype)
        return tl.tensor(operand.handle, model.type)

    def convert(self, a, b, *options, by_rules=semantic.binary_op_type_checking_impl, **more):
        key = name(a), name(b), *options, *more.items()
        if (models := pairs.get(key)) is None:
            return pairs.setdefault(key, by_rules(self, a, b, *options, **more))
        return retyped(self, a, models[0]), retyped(self, b, models[1])

    def broadcast(self, a, b, by_rules=semantic.broadcast_impl_value):
        return (a, b) if a.shape is b.shape else by_rules(self, a, b)

    semantic.binary_op_type_checking_impl, semantic.broadcast_impl_value = convert, broadcast


def _shrink_capacities():
    """So that tiny steps reach every limit."""
    from tenuto.kernels.cuda import jobs, plan

    plan.HEAD_ROWS, plan.MOST_PARTS, jobs.CHUNK = 16, 32, 64
    from tenuto.kernels.cuda import decoder, graphs

    graphs.TOKENS, graphs.PAGES, graphs.RANK = (16, 64), 64, 16
    compile_only = decoder.CudaDecoder._compile
    decoder.CudaDecoder._compile = lambda _: None  # A runner starts in the same way.
    decoder.CudaDecoder._compile.skipped = compile_only


def _dot(_, a, b, total, *options):
    """As the tensor cores do, 16 products at a time. BLAS's order would depend on the tile."""
    left, right = (_floats(each).astype(np.float64) for each in (a, b))
    result = total.data
    for start in range(0, len(right), 16):
        result = (result + left[:, start : start + 16] @ right[start : start + 16]).astype("f")
    return TensorHandle(result, tl.float32)


def _floats(handle):
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data


def _cast(cast, builder, source, dtype):
    """The interpreter's own bfloat16 is slow, and truncates where a GPU rounds."""
    if source.dtype.scalar == tl.bfloat16:
        source = TensorHandle(_floats(source), tl.float32)
    if dtype.scalar != tl.bfloat16:
        return cast(builder, source, dtype)
    rounded = torch.from_numpy(source.data.astype(np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
