"""The models that run on PyTorch's own kernels give on the GPU what they give on the CPU."""

import unittest

import numpy as np
import torch

import tenuto
from tenuto.models.speech.whisper import _convolve
from tenuto.models.video.tower import Tower
from tests.families.checkpoints import tiny_general
from tests.gpu.support import GREEDY, SIMULATED, assert_alike, new_folder
from tests.video.tiny import tiny_smolvlm


class Models(unittest.TestCase):
    def test_the_general_path_resumes_the_cpus_sessions(self):
        # LFM2 has both pages and a state that is replaced whole.
        for kind in ("lfm2",) if SIMULATED else ("gpt2", "gemma2", "mamba", "lfm2"):
            folder, path = tiny_general(new_folder(), kind), new_folder() / "chat.tenuto"
            with (
                self.subTest(kind),
                tenuto.Engine(folder, device="cpu") as cpu,
                tenuto.Engine(folder, device="cuda", memory="8MiB") as gpu,
            ):
                chat = cpu.session()
                assert_alike(gpu.session().send("One", **GREEDY), chat.send("One", **GREEDY))
                chat.save(path)
                moved = gpu.load(path)
                assert_alike(moved.send("Two", **GREEDY), chat.send("Two", **GREEDY))
                moved.save(path)
                assert_alike(cpu.load(path).send("Six", **GREEDY), chat.send("Six", **GREEDY))

    def test_whispers_convolutions_keep_all_of_float32(self):
        torch.manual_seed(0)
        layer, rows = torch.nn.Conv1d(80, 64, 3, stride=2, padding=1), torch.randn(2, 300, 80)
        want = layer.requires_grad_(False)(rows.mT).mT
        got = _convolve(layer.cuda(), rows.cuda()).cpu()
        torch.testing.assert_close(got, want, atol=1e-5, rtol=0)

    def test_the_vision_tower(self):
        folder = tiny_smolvlm(new_folder())
        picture = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
        (got,), (want,) = (Tower(folder, device).encode([picture]) for device in ("cuda", "cpu"))
        torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-3)
