import importlib
import pkgutil

import pytest

import benchmarks


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(benchmarks.__path__)])
def test_a_benchmark_still_finds_the_code_that_it_times(name):
    pytest.importorskip("triton")  # which only Linux has
    module = importlib.import_module(f"benchmarks.{name}")
    assert module.__doc__
