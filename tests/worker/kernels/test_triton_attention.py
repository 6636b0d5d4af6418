import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.worker.kernels.attention_checks import CHECKS

# triton is published for Linux only, and is a dependency there.
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="triton exists only for Linux")


def run_program(name, **environment):
    process = subprocess.run(
        [sys.executable, "-m", f"tests.worker.kernels.{name}"],
        cwd=Path(__file__).parents[3],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.fixture(scope="module")
def interpreter_failures():
    return run_program("attention_checks", TRITON_INTERPRET="1")


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    return run_program("compile_kernels", TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path_factory.mktemp("triton")))


@pytest.mark.parametrize("check", CHECKS)
def test_interpreted_kernels_match_the_reference(interpreter_failures, check):
    assert interpreter_failures[check] is None, interpreter_failures[check]


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_each_kernel_compiles_for_sm_90_once_whatever_the_step(compiled, dtype, head_dim):
    kernels = compiled[f"{dtype}-{head_dim}"]
    assert sorted(kernel["name"] for kernel in kernels) == ["attend_decode", "attend_prefill", "write_kv"]
    for kernel in kernels:
        assert kernel["cubin_bytes"] > 0
        assert kernel["shared_bytes"] <= 99 * 1024
        assert kernel["tensor_cores"] == kernel["name"].startswith("attend")
