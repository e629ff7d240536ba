#!/usr/bin/env bash
# Usage: emulate.sh windows|arm64 FOLDER. Runs trial.py on that system's wheel from dist/, after a
# run of this machine's own, whose losses it must match. It needs micromamba, and for Windows, Wine.
set -euo pipefail
cd "$(dirname "$0")/../.."
system=$1 work=$(realpath -m "$2") python=${PYTHON:-.venv/bin/python}
root=$work/$system
conda=(micromamba create --yes --quiet --override-channels --channel conda-forge --prefix)

install() { # The platform's tag, the folder, and any other packages.
    "$python" -m pip install --quiet --upgrade --only-binary :all: --python-version 3.12 \
        --platform "$1" --platform "${1/_2_28/2014}" --target "$2" dist/*"$1".whl "${@:3}"
}

mkdir -p "$work"
rm -f "$work/losses.json"
"$python" tests/platforms/trial.py "$work"

if [ "$system" = windows ]; then
    export WINEPREFIX=$work/wine WINEDEBUG=-all LANG=C.UTF-8
    export WINEDLLOVERRIDES="ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b;mscoree,mshtml="
    if [ ! -d "$root" ]; then
        "${conda[@]}" "$root" --platform win-64 python=3.12
        rm "$root/DLLs/_wmi.pyd" # It hangs under Wine.
        # Rust's wheels ask for a function that Wine 8 has only under another name.
        : >"$root/empty.c"
        "$python" -m ziglang cc -target x86_64-windows-gnu -c -o "$root/empty.obj" "$root/empty.c"
        "$python" -m ziglang lld-link /dll /noentry /nodefaultlib "$root/empty.obj" \
            /export:ProcessPrng=advapi32.SystemFunction036 "/out:$root/bcryptprimitives.dll"
        winecfg -v win10
    fi
    install win_amd64 "$root/Lib/site-packages" colorama
    wine "$root/python.exe" tests/platforms/trial.py "Z:$work" </dev/null 2>&1 | cat
else
    if [ ! -d "$root" ]; then
        "${conda[@]}" "$work/qemu" qemu-execve-aarch64
        "${conda[@]}" "$root" --platform linux-aarch64 python=3.12 sysroot_linux-aarch64 libstdcxx
    fi
    install manylinux_2_28_aarch64 "$root/lib/python3.12/site-packages"
    # The trial starts its commands itself, and this build of QEMU goes on emulating them.
    export QEMU_CPU=neoverse-n1 QEMU_LD_PREFIX=$root/aarch64-conda-linux-gnu/sysroot
    export QEMU_EXECVE=$work/qemu/bin/qemu-execve-aarch64 LD_LIBRARY_PATH=$root/lib
    "$QEMU_EXECVE" "$root/bin/python3.12" tests/platforms/trial.py "$work"
fi
