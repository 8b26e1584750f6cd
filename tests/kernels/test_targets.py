import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tenuto
from tenuto.kernels.cpu.compiler import FEATURES, HAS_FMA
from tests.kernels.harness import ODD
from tests.kernels.on_target import check_decoders
from tests.tiny_models import tiny_checkpoint

ROOT = Path(__file__).parents[2]


def python(*arguments, **environment):
    command, environment = [sys.executable, *map(str, arguments)], os.environ | environment
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    dtypes = {"llama": torch.bfloat16, "qwen2": torch.float16, "gemma3": torch.float32}
    return [
        tiny_checkpoint(tmp_path_factory.mktemp("odd"), family, dtype=dtype, **ODD)
        for family, dtype in dtypes.items()
    ]


def run_on(cpu, features, folders):
    target = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    return python("-m", "tests.kernels.on_target", *folders, **target).stdout.strip()


@pytest.mark.skipif("avx2" not in FEATURES, reason="this CPU cannot run AVX2")
def test_avx2_gives_the_same_bits_as_this_cpu(folders):
    assert HAS_FMA
    assert run_on("haswell", "+avx,+avx2,+fma,+f16c", folders) == check_decoders(folders)


def test_a_cpu_with_no_extensions_is_correct(folders):
    assert len(run_on("generic", "", folders)) == 64


COMPILE_FOR_ARM = """
import gc; gc.disable()
import sys
from llvmlite import binding, ir
from numpy._core._multiarray_umath import __cpu_features__

__cpu_features__["ASIMDDP"] = sys.argv[1] == "dotprod"
from tenuto.kernels.cpu import compiler

assert ("dotprod" in compiler.FEATURES) == (sys.argv[1] == "dotprod")
compiler.FEATURES, compiler.REGISTER = {sys.argv[1]}, 4
compiler.IS_ARM = compiler.HAS_FMA = compiler.HAS_FLOAT16 = True
compiler.IS_X86 = compiler.HAS_AVX512 = False
from gguf import GGMLQuantizationType as Type
from tenuto.kernels.cpu.block_multiply import emit_module
from tenuto.kernels.cpu.blocks import LAYOUTS
from tenuto.kernels.cpu.tiles import emit_tiles

floats = ir.Module()
signature = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 11 + [ir.IntType(1)])
function = ir.Function(floats, signature, "tiles")
builder = ir.IRBuilder(function.append_basic_block())
emit_tiles(builder, *function.args)
builder.ret_void()
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
target = binding.Target.from_triple("aarch64-unknown-linux-gnu")
machine = target.create_target_machine(features="+" + sys.argv[1], opt=1)
for module in floats, emit_module(LAYOUTS[Type.Q5_K]), emit_module(LAYOUTS[Type.IQ4_NL]):
    print(machine.emit_assembly(binding.parse_assembly(str(module))))
"""


@pytest.mark.parametrize(("feature", "instruction"), [("neon", "mul"), ("dotprod", "sdot")])
def test_the_tiles_compile_for_arm(feature, instruction):
    assembly = python("-c", COMPILE_FOR_ARM, feature).stdout
    assert {"fmla", "fcvtl", instruction} <= set(assembly.split())


PACK = """
import gc; gc.disable()
import torch
from tenuto.kernels.cpu.packing import Packer

Packer().pack(torch.ones(1, 1))
"""


def test_a_read_only_install_compiles_once_and_again_when_any_kernel_file_changes(tmp_path):
    package = tmp_path / "site" / "tenuto"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(tenuto.__file__).parent, package, ignore=ignore)
    # A file in its place stops even root from writing there.
    (package / "kernels" / "cpu" / "__pycache__").touch()

    def compiles(home):
        places = {"HOME": str(home), "XDG_CACHE_HOME": str(home), "NUMBA_CACHE_DIR": ""}
        done = python("-c", PACK, PYTHONPATH=str(package.parent), **places)
        return "Compiling" in done.stderr

    assert compiles(tmp_path)
    assert not compiles(tmp_path)
    with (package / "kernels" / "cpu" / "emit.py").open("a") as source:
        source.write("# changed\n")
    assert compiles(tmp_path)
    assert compiles(home=os.devnull)
