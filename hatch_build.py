"""Builds the native kernels into the package, once for each instruction set.

`pip install` runs this as a build hook. Run it as a script after changing `native/`.
With ONNXTRAIN_TARGET, such as `x86_64-windows`, the wheel is for that system: see `make wheels`.
"""

import os
import platform
import re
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
_SYSTEMS = {
    "linux": ("linux-gnu.2.28", ".so", "manylinux_2_28_{machine}"),
    "macos": ("macos.11.0", ".dylib", "macosx_11_0_{name}"),
    "windows": ("windows-gnu", ".dll", "win_{name}"),
}
"""Zig's name for each, a library's suffix, and the wheel's tag. Only the C runtime is needed."""
_NAMES = {"aarch64-macos": "arm64", "aarch64-windows": "arm64", "x86_64-windows": "amd64"}


def architecture():
    name = platform.machine().lower()
    return _ARCHITECTURES.get(name, name)


def own_target():
    system = {"darwin": "macos", "win32": "windows"}.get(sys.platform, "other")
    return f"{architecture()}-{'linux' if platform.libc_ver()[0] == 'glibc' else system}"


def describe(target):
    """Zig's name for the target, a library's suffix, and the wheel's tag."""
    machine, system = target.split("-")
    if system == "other":
        return f"{machine}-native", ".so", re.sub("[-.]", "_", sysconfig.get_platform())
    triple, suffix, tag = _SYSTEMS[system]
    return (
        f"{machine}-{triple}",
        suffix,
        tag.format(machine=machine, name=_NAMES.get(target, machine)),
    )


def compile_library(sources, instruction_set, library, target=None):
    target = target or own_target()
    processor = PROCESSORS.get(target.split("-")[0], _PORTABLE)[instruction_set]
    # As `cc`, the compiler links no C++ library.
    command = [sys.executable, "-m", "ziglang", "cc", "-shared", "-s", "-o", library, *FLAGS]
    command += ["-target", describe(target)[0], f"-mcpu={processor}"]
    command += [f"-DISA_{instruction_set.upper()}", f"-I{ROOT / 'native'}", *sources]
    subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")


def build(folder, target=None):
    """Compile the libraries into the folder, for this system or another."""
    target, sources = target or own_target(), sorted((ROOT / "native").glob("*.cpp"))
    for name in PROCESSORS.get(target.split("-")[0], _PORTABLE):
        compile_library(sources, name, folder / (name + describe(target)[1]), target)
    for imports in folder.glob("*.lib"):  # Windows' linker makes these, and nothing reads them.
        imports.unlink()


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
            target = os.environ.get("ONNXTRAIN_TARGET")
            build_data["pure_python"] = False
            build_data["tag"] = f"py3-none-{describe(target or own_target())[2]}"
            if target:  # A wheel for others must not lack its kernels.
                build(folder, target)
                return
        if complaint := build_or_explain(folder):
            self.app.display_warning(f"The native kernels were not built:\n{complaint}")


if __name__ == "__main__":
    sys.exit(build_or_explain(ROOT / "src" / FOLDER))
