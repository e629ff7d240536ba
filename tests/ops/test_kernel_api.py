"""`native/ort.h` says what the runtime's own header says. The compiler is the judge."""

import re
import subprocess
import sys

import pytest
from tools import ROOT, installed

OURS = (ROOT / "native" / "ort.h").read_text(encoding="utf-8")


def compiled(folder, header):
    _, theirs = installed("include/onnxruntime/core/session/onnxruntime_c_api.h")
    (folder / "ort.h").write_text(header, encoding="utf-8")
    command = [sys.executable, "-m", "ziglang", "c++", "-std=c++20", "-c", "-o", folder / "api.o"]
    command += [
        f"-I{folder}",
        f"-I{theirs.parent}",
        ROOT / "tests/helpers/kernel_checks" / "same_api.cpp",
    ]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_headers_agree(tmp_path):
    done = compiled(tmp_path, OURS)
    assert done.returncode == 0, done.stderr


def test_every_constant_and_field_is_compared():
    checks = (ROOT / "tests/helpers/kernel_checks" / "same_api.cpp").read_text(encoding="utf-8")
    fields = re.findall(r"(\w+)(?:\)\(|\[|[,;] ?(?=[A-Z\n]))", OURS[OURS.index("struct ApiBase") :])
    names = {*re.findall(r"\bk[A-Z]\w+", OURS), *fields} - {"size_t"}
    assert len(names) > 25
    assert not names - set(re.findall(r"\w+", checks))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("X(86,", "X(87,"),
        ("const char*, float*", "const char*, double*"),
        ("kInt16 = 5", "kInt16 = 4"),
        ("variadic[4]", "variadic[3]"),
    ],
)
def test_a_planted_difference_is_caught(tmp_path, right, wrong):
    assert re.search("static.assert", compiled(tmp_path, OURS.replace(right, wrong)).stderr)
