"""Builds the native kernels into the package, once for each instruction set.

`pip install` runs this as a build hook. Run it as a script after changing `native/`.
"""

import platform
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).parent
FOLDER = "onnxtrain/ops/lib"
FLAGS = ["-std=c++20", "-O3", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti"]
# The compiler must not fuse a multiplication and an addition, which would change the rounding.
FLAGS += ["-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-DNDEBUG"]
_PORTABLE, _AVX2 = {"portable": "baseline"}, "baseline+avx2+fma"
_AVX512 = f"{_AVX2}+avx512f+avx512dq+avx512bw+avx512vl"
PROCESSORS = {
    "x86_64": {
        "portable": "baseline",
        "avx2": _AVX2,
        "avx512": _AVX512,
        "avx512vnni": f"{_AVX512}+avx512vnni",
    },
    "aarch64": {"portable": "baseline", "dotprod": "baseline+dotprod"},
}
"""For each architecture, what the compiler may assume in each instruction set's library."""
_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
_SUFFIXES = {"linux": ".so", "darwin": ".dylib", "win32": ".dll"}


def architecture():
    name = platform.machine().lower()
    return _ARCHITECTURES.get(name, name)


def system():
    """Zig's name for this system, and the wheel's tag. The library needs only the C runtime."""
    if platform.libc_ver()[0] == "glibc":
        return "linux-gnu.2.28", f"manylinux_2_28_{architecture()}"
    if sys.platform == "darwin":
        return "macos.11.0", f"macosx_11_0_{platform.machine()}"
    return "native", sysconfig.get_platform().replace("-", "_").replace(".", "_")


def compile_library(sources, instruction_set, library, machine=None):
    machine = machine or architecture()
    processor = PROCESSORS.get(machine, _PORTABLE)[instruction_set]
    # As `cc`, the compiler links no C++ library.
    command = [sys.executable, "-m", "ziglang", "cc", "-shared", "-s", "-o", library, *FLAGS]
    command += ["-target", f"{machine}-{system()[0]}", f"-mcpu={processor}"]
    command += [f"-DISA_{instruction_set.upper()}", f"-I{ROOT / 'native'}", *sources]
    subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")


def build(folder, machine=None):
    """Compile the libraries into the folder, for this architecture or another."""
    sources = sorted((ROOT / "native").glob("*.cpp"))
    for name in PROCESSORS.get(machine or architecture(), _PORTABLE):
        compile_library(
            sources, name, folder / (name + _SUFFIXES.get(sys.platform, ".so")), machine
        )


def build_or_explain(folder):
    """Returns the compiler's complaint, if any. The package then shows it in its notice."""
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.iterdir():
        stale.unlink()
    try:
        build(folder)
    except subprocess.CalledProcessError as error:
        complaint = error.stderr.strip() or str(error)
        (folder / "failure.txt").write_text(complaint, encoding="utf-8")
        return complaint
    return None


class KernelsHook(BuildHookInterface):
    def initialize(self, version, build_data):
        folder = ROOT / "src" / FOLDER
        if version != "editable":
            self._scratch = tempfile.TemporaryDirectory()
            folder = Path(self._scratch.name)
            build_data["force_include"][self._scratch.name] = FOLDER
            build_data["pure_python"], build_data["tag"] = False, f"py3-none-{system()[1]}"
        if complaint := build_or_explain(folder):
            self.app.display_warning(f"The native kernels were not built:\n{complaint}")


if __name__ == "__main__":
    sys.exit(build_or_explain(ROOT / "src" / FOLDER))
