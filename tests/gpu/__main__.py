"""Checks tenuto on a GPU, then measures it against the card's limits: python -m tests.gpu

It runs offline from a source folder, and needs only tenuto's own requirements and Triton.
"""

import argparse
import gc
import os
import subprocess
import sys
import unittest
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MODULES = ("products", "decoding", "families", "sampling", "sessions", "models", "robot")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument(
        "--simulate", action="store_true", help="use the CPU and Triton's interpreter as the GPU"
    )
    parser.add_argument("--only", choices=("checks", "benchmark", "families", "robot"))
    parser.add_argument(
        "-k", metavar="TEXT", default="", help="run the checks with this in the name"
    )
    arguments = parser.parse_args()
    os.environ |= {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(arguments.simulate))}
    sys.path.append(str(ROOT / "src"))

    from tenuto.startup import uncollected

    with ExitStack() as stack:
        stack.callback(gc.unfreeze)  # Or Triton reports each of its frozen objects as a leak.
        with uncollected():
            import torch
            import transformers
            import triton

            if arguments.simulate:
                from tests.gpu.interpreter import interpreted_gpu

                stack.enter_context(interpreted_gpu())
            elif not torch.cuda.is_available():
                parser.error("PyTorch finds no GPU; add --simulate to run on the CPU at tiny sizes")
            find_checks()  # For its imports.
        transformers.logging.disable_progress_bar()
        versions = (f"{each.__name__} {each.__version__}" for each in (torch, triton, transformers))
        print(torch.cuda.get_device_properties(0).name, *versions, sep=", ", flush=True)

        passed = True
        if arguments.only in (None, "checks"):
            is_here = arguments.simulate or arguments.k
            passed = run_checks(arguments.k) if is_here else run_checks_side_by_side()
        if arguments.only in (None, "benchmark"):
            from benchmarks import gpu

            passed &= gpu.run(gpu.TINY if arguments.simulate else gpu.FULL)
        if arguments.only in (None, "families") and not arguments.simulate:
            passed &= import_module("benchmarks.families_gpu").run()
        has_robot = not arguments.simulate and import_module("tests.gpu.robot").INSTALLED
        if arguments.only in (None, "robot") and has_robot:
            import_module("benchmarks.robot_gpu").run()
    sys.exit(not passed)


def find_checks(pattern=""):
    loader = unittest.TestLoader()
    loader.testNamePatterns = [f"*{pattern}*"]
    return loader.loadTestsFromNames([f"tests.gpu.{name}" for name in MODULES])


def run_checks(pattern):
    result = unittest.TextTestRunner(verbosity=2).run(find_checks(pattern))
    forbidden = result.skipped and os.environ.get("TENUTO_FORBID_SKIPS")
    return result.testsRun > 0 and result.wasSuccessful() and not forbidden


def run_checks_side_by_side():
    """Compiling takes most of their time, and a kernel's fault ruins its whole process."""

    def run(name):
        command = [sys.executable, "-m", "tests.gpu", "--only", "checks", "-k", name]
        environment = os.environ | {"OMP_NUM_THREADS": "2"}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        print(done.stderr, flush=True)
        return done.returncode == 0

    checks = [check for module in find_checks() for case in module for check in case]
    names = dict.fromkeys(check.id().rpartition(".")[0] + "." for check in checks)
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return all(list(threads.map(run, names)))


main()
