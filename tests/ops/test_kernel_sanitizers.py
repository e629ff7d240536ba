"""The kernels' tests pass under the address and undefined-behaviour sanitizers.

That includes the AVX-512 code, on a stand-in for its instructions.
"""

import os
import platform
import shutil
import subprocess
import sys

import pytest
from kernel_checks.running import OTHER_BUILDS
from tools import ROOT, lacking

import hatch_build
from onnxtrain.ops import library

pytestmark = pytest.mark.slow

HELPERS = ROOT / "tests/helpers/kernel_checks"
TESTS = [
    f"tests/ops/test_kernel_{name}.py"
    for name in ("linear", "head", "attention", "pointwise", "mixers", "door")
]
FLAGS = ["-shared", "-Og", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
FLAGS += [f"-I{ROOT / 'native'}", "-DRegisterCustomOps=register_kernels"]
INSTRUCTION_SETS = {
    "portable": [],
    "avx2": ["-mavx2", "-mfma"],
    "avx512vnni": ["-mavx2", "-mfma", f"-I{HELPERS / 'stand_in'}", "-Wno-psabi"],
}


def build(folder, name):
    sources = [*sorted((ROOT / "native").glob("*.cpp")), HELPERS / "exact_memory.cpp"]
    command = ["g++", *hatch_build.FLAGS, *FLAGS, *INSTRUCTION_SETS[name], f"-DISA_{name.upper()}"]
    subprocess.run([*command, *sources, "-o", folder / f"{name}.so"], check=True)


def sanitized(folder, *arguments):
    # Without the C++ library, the sanitizer cannot pass on the runtime's exceptions.
    preloaded = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    variables = {
        OTHER_BUILDS: str(folder),
        "LD_PRELOAD": " ".join(preloaded),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-qx", "--noconftest", "--capture=sys", *arguments]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )


def test_every_instruction_set(tmp_path):
    if (sys.platform, platform.machine()) != (
        "linux",
        "x86_64",
    ) or "avx2" not in library.runnable():
        pytest.skip("needs Linux and AVX2")
    if not shutil.which("g++"):
        lacking("needs g++")
    for name in INSTRUCTION_SETS:
        build(tmp_path, name)
    done = sanitized(tmp_path, *TESTS)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[:4000]
