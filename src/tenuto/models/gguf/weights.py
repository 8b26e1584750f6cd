"""A GGUF file's tensors by their roles, with what llama.cpp's converter did to them undone."""

import math

import numpy as np
import torch
from blake3 import blake3
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from tenuto.identity import tensor_bytes
from tenuto.kernels.architecture import DeltaNet
from tenuto.kernels.batch import Lora
from tenuto.kernels.quantised import Quantised
from tenuto.kernels.roles import LINEARS, ReadStored, ReadWeight, Role
from tenuto.models.fused.checkpoint import Checkpoint
from tenuto.models.fused.kv_range import KVRange, in_rows
from tenuto.models.fused.wrappers import WRAPPERS
from tenuto.models.gguf.architecture import ARCHITECTURES, architecture, family_of
from tenuto.models.gguf.file import GGUFFile
from tenuto.models.gguf.header import FLOATS, damaged
from tenuto.models.gguf.tensors import locate

_MATRICES: tuple[Role, ...] = ("embedding", "head", "input_embedding", *LINEARS)
_INTERLEAVING = ("llama", "mistral3")
"""In these, RoPE's pairs are neighbours, and not one from each half of a head."""
_SCALE_AT = {Type.Q2_K: -2, Type.Q3_K: -1, Type.Q6_K: -1, Type.TQ1_0: -1, Type.TQ2_0: -1}
"""Which float16 of a block is its scale, where that is not the first."""
_EXPONENT = 0x7C00
"""Of a float16. It is all ones in infinities and NaN."""
_NO_FLOAT16 = (Type.IQ1_M, Type.MXFP4, Type.NVFP4)


class GGUFWeights(Checkpoint):
    def __init__(self, file: GGUFFile) -> None:
        self._file, self._family = file, family_of(file)
        self.architecture = architecture(file, self._family)
        self._places = locate(file, self._family, self.architecture)
        self._digests = {}
        # An adapter may have been trained on the model for text alone, or on a multimodal one.
        model_type = ARCHITECTURES[file.arch]
        wrappers = (each for each in WRAPPERS.values() if each.defaults["model_type"] == model_type)
        self._nestings = self._family.nestings + sum((each.nestings for each in wrappers), ())

    def read(self, role: Role, layer: int, *, bias: bool = False) -> Tensor:
        stored = self.read_stored(role, layer, bias=bias)
        return stored.dequantised() if isinstance(stored, Quantised) else stored

    def read_stored(self, role: Role, layer: int, *, bias: bool = False) -> Tensor | Quantised:
        """Norms are stored as their gains. DeltaNet's value heads stay in the file's order."""
        name, outputs = self._places[role, layer, bias]
        stored, shape = self._load(name, role), self.architecture.shape(role, layer)
        data = stored.data if isinstance(stored, Quantised) else stored
        if outputs:
            data = data[outputs] if bias else data[..., outputs, :]
        if role in ("query", "key") and self._file.arch in _INTERLEAVING:
            pairs = data.unflatten(0, (-1, self.architecture.head_dim // 2, 2))
            data = pairs.transpose(1, 2).flatten(0, 2)
        if isinstance(stored, Quantised):
            if role in _MATRICES and not bias:
                return Quantised(data.reshape(*shape[:-1], -1), stored.type)
            data = Quantised(data, stored.type).dequantised()
        data = data.reshape(shape[:1] if bias else shape)
        if role == "router_norm":
            return data.float() / math.sqrt(self.architecture.hidden)
        if role == "delta_log_rate":
            if (data > 0).any():
                raise damaged(self._file.path, f"{name} has positive numbers")
            return data.float().neg().log()
        return data

    def gpu_readers(self) -> tuple[ReadWeight, ReadStored]:
        """A GPU's kernels have no block formats, so a quantised model runs in bfloat16."""
        if all(entry.type in FLOATS for entry in self._file.tensors.values()):
            return self.read, self.read
        return self._read_bfloat16, self._read_bfloat16

    def kv_range(self) -> KVRange:
        return KVRange(self.architecture, self.read, self.read_stored)

    def fit(self, lora: Lora) -> Lora:
        net, fitted = self.architecture.delta_net, dict(lora)
        if not (net and net.tiled):
            return lora
        for (role, layer), (a, b) in lora.items():
            if role == "delta_output":
                fitted[role, layer] = _tiled(a.T, net).T.contiguous(), b
            elif role == "delta_qkv":
                keys = 2 * net.key_heads * net.key_dim
                fitted[role, layer] = a, torch.cat([b[:keys], _tiled(b[keys:], net)])
            elif role in ("delta_gate", "delta_beta", "delta_step"):
                fitted[role, layer] = a, _tiled(b, net)
        return fitted

    def _read_bfloat16(self, role: Role, layer: int, *, bias: bool = False) -> Tensor:
        stored = self.read_stored(role, layer, bias=bias)
        if not isinstance(stored, Quantised):
            # The embedding's dtype decides that of the other matrices.
            return stored.bfloat16() if role == "embedding" else stored
        wide = torch.empty(self.architecture.shape(role, layer), dtype=torch.bfloat16)
        rows, done = wide.flatten(0, -2), 0
        for part in in_rows(stored):
            rows[done : done + len(part)] = part
            done += len(part)
        return wide

    def _load(self, name: str, role: Role) -> Tensor | Quantised:
        stored = self._file.read(name)
        if name not in self._digests:
            path, _, _, kind, shape = self._file.entry(name)
            data = tensor_bytes(stored.data if isinstance(stored, Quantised) else stored)
            # GGUF has no checksums, but garbage nearly always shows in these ways.
            if not is_finite(stored):
                raise damaged(path, f"{name} has numbers that are not finite")
            if role in ("attention_norm", "mlp_norm", "final_norm") and not data.any():
                raise damaged(path, f"{name} is all zeros, as in a download that has not ended")
            digest = blake3(f"{name} {kind.name} {shape}\n".encode())
            self._digests[name] = digest.update(data.data).digest()
        return stored


def _tiled(rows: Tensor, net: DeltaNet) -> Tensor:
    """Rows for each value head, from Hugging Face's order of heads to the file's."""
    by_key: Tensor = rows.unflatten(0, (net.key_heads, net.value_heads // net.key_heads, -1))
    return by_key.transpose(0, 1).flatten(0, 2)


def is_finite(stored: Tensor | Quantised) -> bool:
    if not isinstance(stored, Quantised):
        return all(map(math.isfinite, stored.aminmax()))
    if stored.type in _NO_FLOAT16:
        return True
    blocks = stored.data.numpy().view(np.uint16).reshape(-1, GGML_QUANT_SIZES[stored.type][1] // 2)
    exponents = blocks[:, _SCALE_AT.get(stored.type, 0)] & _EXPONENT
    return bool(exponents.max() < _EXPONENT)
