"""Checks tenuto on a GPU, then races it against transformers: python -m tests.gpu

It runs offline from a source folder, and needs only tenuto's own requirements and Triton.
"""

import argparse
import os
import sys
import unittest
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MODULES = ("decoding", "sessions", "models", "robot")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument(
        "--simulate", action="store_true", help="use the CPU and Triton's interpreter as the GPU"
    )
    parser.add_argument("--only", choices=("checks", "benchmark"))
    parser.add_argument(
        "-k", metavar="TEXT", default="", help="run the checks with this in the name"
    )
    arguments = parser.parse_args()
    os.environ |= {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(arguments.simulate))}
    sys.path.append(str(ROOT / "src"))

    import torch
    import transformers
    import triton

    transformers.logging.disable_progress_bar()
    with ExitStack() as stack:
        if arguments.simulate:
            simulate(stack)
        elif not torch.cuda.is_available():
            parser.error("PyTorch finds no GPU; add --simulate to run on the CPU at tiny sizes")
        versions = (f"{each.__name__} {each.__version__}" for each in (torch, triton, transformers))
        print(torch.cuda.get_device_properties(0).name, *versions, sep=", ", flush=True)

        passed = arguments.only == "benchmark" or run_checks(arguments.k)
        if arguments.only != "checks":
            from benchmarks import gpu

            gpu.race(gpu.TINY if arguments.simulate else gpu.FULL)
            if not arguments.simulate and import_module("tests.gpu.robot").INSTALLED:
                import_module("benchmarks.robot_gpu").run()
    sys.exit(not passed)


def simulate(stack):
    from triton.runtime import interpreter

    from tenuto.kernels.cuda.decoder import CudaDecoder
    from tests.gpu.simulator import launching, simulated_gpu

    stack.enter_context(simulated_gpu())
    kernel, builder = interpreter.InterpretedFunction, interpreter.interpreter_builder
    kernel.run = launching(kernel.run)
    # These take most of the time and check nothing here; compiling.py covers the first.
    CudaDecoder._compile = lambda _: None
    builder.options = replace(builder.options, sanitize_overflow=False)

    # Triton 3.6 converts a loop's bounds in a way that NumPy 2.4 refuses.
    def prepare_tensors(tensor, *rest, prepare=interpreter._patch_lang_tensor):
        prepare(tensor, *rest)
        tensor.__index__ = lambda self: self.handle.data.item()

    interpreter._patch_lang_tensor = prepare_tensors


def run_checks(pattern):
    loader = unittest.TestLoader()
    loader.testNamePatterns = [f"*{pattern}*"]
    suite = loader.loadTestsFromNames([f"tests.gpu.{name}" for name in MODULES])
    result = unittest.TextTestRunner(verbosity=2).run(suite)
    forbidden = result.skipped and os.environ.get("TENUTO_FORBID_SKIPS")
    return result.testsRun > 0 and result.wasSuccessful() and not forbidden


main()
