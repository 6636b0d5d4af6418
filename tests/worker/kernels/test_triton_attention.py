import json
import os
import subprocess
import sys
from collections import Counter
from itertools import product
from pathlib import Path

import pytest

from tests.worker.kernels.attention_checks import QUICK_TRITON_CHECKS, TRITON_CHECKS

# triton is published for Linux only, and is a dependency there.
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="triton exists only for Linux")


def run_program(name, *arguments, **environment):
    process = subprocess.run(
        [sys.executable, "-m", name, *map(str, arguments)],
        cwd=Path(__file__).parents[3],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "checks",
    [list(QUICK_TRITON_CHECKS), slow([name for name in TRITON_CHECKS if name not in QUICK_TRITON_CHECKS])],
    ids=len,
)
def test_interpreted_kernels_match_the_reference(checks):
    failures = json.loads(run_program("tests.worker.kernels.attention_checks", *checks, TRITON_INTERPRET="1"))
    assert list(failures) == checks
    assert not any(failures.values()), "\n".join(filter(None, failures.values()))


SHARED_KIB = {80: 163, 89: 99, 90: 227}  # the most that one program may have
QUICK_TARGET = (90, "bfloat16", 128)
TARGETS = [*product(SHARED_KIB, ["float16", "bfloat16"], [64, 128]), (89, "float32", 128)]


@pytest.mark.parametrize(
    ("capability", "dtype", "head_dim"), [each if each == QUICK_TARGET else slow(*each) for each in TARGETS]
)
def test_each_configuration_compiles_once_and_fits_its_card(capability, dtype, head_dim, tmp_path):
    environment = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    kernels = json.loads(
        run_program("tests.worker.kernels.compile_kernels", capability, dtype, head_dim, **environment)
    )
    counts = Counter(kernel["name"] for kernel in kernels)
    assert counts == {"attend": 3, "merge_parts": 2, "rope_write": 2, "add_norm": 1, "silu_gate": 1, "draw": 1}
    for kernel in kernels:
        assert kernel["shared_bytes"] <= SHARED_KIB[capability] * 1024, kernel
        if dtype != "float32":
            assert kernel["spilled_bytes"] == 0, kernel
            assert kernel["tensor_cores"] == kernel["pipelined"] == (kernel["name"] == "attend"), kernel
    if capability == 90:  # a prefill's loop goes on while later tiles are on their way
        prefills = [kernel for kernel in kernels if kernel["name"] == "attend" and kernel["warps"] == 8]
        assert [kernel["copies_left_in_flight"] >= 2 for kernel in prefills] == [True, True], prefills


@pytest.mark.slow
def test_gpu_check_runs_at_toy_size_and_says_that_it_measured_nothing():
    report = run_program("benchmarks.gpu_check", "--toy")
    assert "ok      the server under mixed load" in report
    assert "NOT A MEASUREMENT" in report and "from the host tier" in report and "FAILED" not in report


def test_gpu_check_needs_little_beside_torch():
    """An offline GPU host has none of these."""
    absent = ["redis", "hiredis", "llguidance", "preshed", "zmq", "httptools", "uvloop", "rich", "psutil"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import benchmarks.gpu_check"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[3], check=True)
