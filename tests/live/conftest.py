import contextlib
import json
import shutil

import pytest

from tests.live.engines import Sglang, Vllm
from tests.live.fleet import TOOLS_TEMPLATE, Fleet
from tests.live.network import open_loopback
from tests.support.tiny_models import write_tiny_model


@pytest.fixture(scope="session", autouse=True)
def loopback():
    open_loopback()


@pytest.fixture(
    scope="session",
    params=[pytest.param(Vllm, marks=pytest.mark.vllm), pytest.param(Sglang, marks=pytest.mark.sglang)],
    ids=lambda kind: kind.name,
)
def engine_class(request):
    """A test that uses this runs once in `make test-vllm` and once in `make test-sglang`."""
    return request.param


@pytest.fixture(scope="session")
def model(smollm2, tmp_path_factory):
    """Tiny random weights with SmolLM2's tokenizer and template. What is cached does not depend on the weights."""
    folder = write_tiny_model("qwen3", tmp_path_factory.mktemp("model"), vocab_size=49152)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm2 / name, folder)
    return folder


@pytest.fixture(scope="session")
def fleet(engine_class, model, tmp_path_factory):
    """Two engines with a template for tools and reasoning: one with blocks of 64, and one with its smallest."""
    flags = ["--chat-template", TOOLS_TEMPLATE]
    if engine_class is Sglang:
        flags += ["--reasoning-parser", "qwen3"]  # without one, it leaves thinking blocks out of a prompt
    block_sizes = (64, None if engine_class is Sglang else 32)
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(engine_class(model, block_size, *flags)) for block_size in block_sizes]
        yield Fleet(stack, engines, tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def mistakes(smollm2, model, tmp_path_factory):
    """A router's flags with one thing that is not the fleet's, by the name of the doctor's check for it."""
    folder = tmp_path_factory.mktemp("fewer_merges")
    definition = json.loads((smollm2 / "tokenizer.json").read_bytes())
    del definition["model"]["merges"][1000:]
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    shutil.copy(smollm2 / "tokenizer_config.json", folder)
    return {
        "template": ["--model", model, "--chat-template", TOOLS_TEMPLATE.with_name("neighbours.jinja")],
        "tokenizer": ["--model", folder, "--chat-template", TOOLS_TEMPLATE],
    }
