"""DreamZero gives on the GPU what it gives on the CPU, and its calls do not wait for the host."""

import unittest
import warnings
from contextlib import contextmanager
from importlib.util import find_spec
from unittest.mock import Mock, patch

import numpy as np
import torch

import tenuto
from tests.gpu import simulator
from tests.gpu.support import SIMULATED, new_folder

if INSTALLED := all(map(find_spec, ("av", "diffusers", "ftfy"))):
    from tenuto.models.dreamzero import norms, triton_norms
    from tenuto.models.dreamzero.layers import norms_for
    from tests.dreamzero.checkpoints import observe, tiny_checkpoint


@contextmanager
def counting_waits():
    """Gives a list, which afterwards has an item for each time that the host waited."""
    waits, before = [], len(simulator.waits)
    if SIMULATED:
        yield waits
        waits += simulator.waits[before:]
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    found = [each for each in caught if "called a synchronizing" in str(each.message)]
    waits += [f"{each.filename}:{each.lineno}" for each in found]


@unittest.skipUnless(INSTALLED, "DreamZero needs the robot extra")
class Robot(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = tiny_checkpoint(new_folder())

    def engine(self, device, **options):
        engine = tenuto.Engine(
            self.folder, device=device, schedule="mask5", memory="8MiB", **options
        )
        return self.enterContext(engine)

    def test_the_dits_kernels_equal_pytorch(self):
        generator = torch.Generator().manual_seed(0)
        for tokens, width, head_dim in ((3, 5120, 128), (70, 48, 24)):
            rows, vector = (2, tokens, width), (width,)
            shapes = {
                "add_and_norm": [rows, rows, vector, vector, vector],
                "norm_and_rotate": [(2, tokens, 3, width), (2, width), (tokens, head_dim // 2, 2)],
            }
            for name, sizes in shapes.items():
                host = [torch.randn(size, generator=generator) for size in sizes]
                device = [tensor.cuda() for tensor in host]
                want = getattr(norms, name)(*host, 1e-6), host[0]
                got = getattr(triton_norms, name)(*device, 1e-6), device[0]
                torch.testing.assert_close(
                    [each if each is None else each.cpu() for each in got], list(want),
                    atol=1e-4, rtol=1e-4,
                )  # fmt: skip

    def test_with_no_compiler_it_warns_at_load_and_uses_pytorchs_norms(self):
        arguments = torch.device("cuda", 0), torch.bfloat16, 48, Mock(heads=2)
        assert norms_for(*arguments) is triton_norms
        missing = RuntimeError("Failed to find C compiler")
        with (
            patch.object(type(triton_norms._add_and_norm), "run", side_effect=missing),
            self.assertLogs("tenuto", "WARNING") as logs,
        ):
            assert norms_for(*arguments) is norms
        assert "C compiler" in logs.output[0]

    def test_a_robot_goes_on_from_the_cpu(self):
        self.enterContext(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        cpu, gpu = (self.engine(d, dtype="float32", streaming_vae=True) for d in ("cpu", "cuda"))
        robot, path = cpu.session(), new_folder() / "robot.tenuto"
        robot.send(observe(0))
        robot.save(path)
        moved = gpu.load(path)
        got, want = (session.send(observe(1)).actions for session in (moved, robot))
        np.testing.assert_allclose(got, want, atol=2e-3)
        assert moved.view("kv")[0][0].is_cuda
        np.testing.assert_allclose(moved.video().astype(int), robot.video().astype(int), atol=2)

    def test_a_call_is_in_bfloat16_and_waits_only_for_its_result(self):
        engine = self.engine("cuda")
        first, robot = engine.session(), engine.session()
        first.send(observe(0))  # It waits for the instruction's encoding too, and then holds it.
        for call in (0, 1):  # One begins a window, and one goes on with it.
            with counting_waits() as waits:
                robot.send(observe(call))
            assert len(waits) == 1, waits
        assert robot.view("kv")[0][0].dtype == torch.bfloat16
