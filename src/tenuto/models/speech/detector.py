"""Silero's network, which says how likely each moment of a sound is to be speech."""

from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tenuto.errors import import_extra

FRAME = 512
"""The samples that get one probability: 32 ms."""
CONTEXT = 64
"""The samples before a frame that the network also reads."""


class Memory(NamedTuple):
    """What the network carries from one piece of a sound to the next."""

    unread: np.ndarray = np.zeros(CONTEXT, np.float32)
    """The next frame's context, and as much of that frame as has come."""
    hidden: np.ndarray = np.zeros((1, 1, 128), np.float32)
    cell: np.ndarray = np.zeros((1, 1, 128), np.float32)


class Detector:
    def __init__(self) -> None:
        runtime = import_extra("onnxruntime", "speech")
        # Found and not imported, since importing it sets PyTorch to one thread.
        package = find_spec("silero_vad") or import_extra("silero_vad", "speech").__spec__
        assert package and package.origin
        path = Path(package.origin).with_name("data") / "silero_vad_16k_sequence.onnx"
        options = runtime.SessionOptions()
        options.intra_op_num_threads = 1
        self._network = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def rate(self, batch: list[tuple[Memory, np.ndarray]]) -> list[tuple[Memory, list[float]]]:
        """The probability of speech in each frame that these samples complete."""
        return [self._rate(memory, samples) for memory, samples in batch]

    def _rate(self, memory: Memory, samples: np.ndarray) -> tuple[Memory, list[float]]:
        samples = np.concatenate([memory.unread, samples])
        if len(samples) < CONTEXT + FRAME:
            return memory._replace(unread=samples), []
        frames = np.lib.stride_tricks.sliding_window_view(samples, CONTEXT + FRAME)[::FRAME]
        inputs = {"input": frames.copy(), "h": memory.hidden, "c": memory.cell}
        chances, hidden, cell = self._network.run(["speech_probs", "hn", "cn"], inputs)
        return Memory(samples[len(frames) * FRAME :].copy(), hidden, cell), chances.tolist()
