"""The recipes of docs/quickstart.md, run as they are printed, with the real frameworks against `warmroute up`."""

import json
import os
import re
import subprocess

import anthropic
import openai
import pytest

from tests.support.manual import ROOT
from tests.support.processes import Process, Router, free_port, http, wait_for

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(600)]

TOOLS = ROOT / ".tools/frameworks"
OFFLINE = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module")
def up(smollm2, tmp_path_factory):
    log = tmp_path_factory.mktemp("log") / "access.jsonl"
    with Router("--model", smollm2, "--served-model-name", "smol", "--access-log", log, command=["up"]) as router:
        router.access_log = log
        yield router.ready(2)


def recipe(heading, up):
    page = (ROOT / "docs/quickstart.md").read_text()
    code = re.search(rf"^### {heading}\n.*?```\w+\n(.*?)```", page, re.M | re.S)[1]
    return code.replace("http://127.0.0.1:30000", up.url).replace("http://127.0.0.1:29000", up.admin_url)


def requests(up):
    return [json.loads(line) for line in up.access_log.read_text().splitlines()]


def second_request(up, earlier):
    return wait_for(lambda: requests(up)[len(earlier) + 1 :])[0]


@pytest.mark.parametrize("heading", ["LangChain", "The Agents SDK"])
def test_a_second_run_hits_in_its_session(up, heading):
    command = [TOOLS / "clients/bin/python", "-c", recipe(heading, up)]
    earlier = requests(up)
    for _ in range(2):
        done = subprocess.run(command, capture_output=True, text=True, env=OFFLINE)
        assert done.returncode == 0, done.stderr
    request = second_request(up, earlier)
    assert (request["reason"], request["cached_tokens"] > 0) == ("session", True)
    assert int(done.stdout.split()[-1]) == request["cached_tokens"]


def test_a_second_turn_reports_a_hit_in_each_makers_sdk(up):
    def question(api):
        return {"role": "user", "content": f"I use {api}. " + "Tell me about the rivers of France. " * 4}

    more = {"role": "user", "content": "And of Spain?"}
    client = openai.OpenAI(base_url=f"{up.url}/v1", api_key="none")
    first = client.chat.completions.create(model="smol", messages=[question("chat")], max_tokens=8)
    turns = [question("chat"), first.choices[0].message, more]
    second = client.chat.completions.create(model="smol", messages=turns, max_tokens=8)
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 16

    first = client.responses.create(model="smol", input=[question("Responses")], max_output_tokens=16)
    second = client.responses.create(model="smol", input=[more], previous_response_id=first.id, max_output_tokens=16)
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 16

    messages = anthropic.Anthropic(base_url=up.url, api_key="none").messages
    first = messages.create(model="smol", messages=[question("Messages")], max_tokens=8)
    turns = [question("Messages"), {"role": "assistant", "content": first.content}, more]
    second = messages.create(model="smol", messages=turns, max_tokens=8)
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens + first.usage.cache_read_input_tokens - 16


STRUCTURED = """
from typing import Literal
from pydantic import BaseModel, Field

class River(BaseModel):
    name: str = Field(max_length=12)
    continent: Literal["Africa", "Europe"]
"""
USES = {
    "LangChain": """
for method in ("json_schema", "function_calling"):
    river = chat.with_structured_output(River, method=method).invoke("Describe the Seine as JSON.")
    assert isinstance(river, River), river
""",
    "The Agents SDK": """
river = agents.Runner.run_sync(agent.clone(output_type=River), "Describe the Seine as JSON.").final_output
assert isinstance(river, River), river

@agents.function_tool
def look_up(river: River) -> str:
    return f"found in {river.continent}"

forced = agents.ModelSettings(max_tokens=64, temperature=0, tool_choice="required", parallel_tool_calls=False)
caller = agent.clone(tools=[look_up], model_settings=forced, tool_use_behavior="stop_on_first_tool")
assert agents.Runner.run_sync(caller, "Where is the Seine?").final_output.startswith("found in ")
""",
}


@pytest.mark.parametrize("heading", USES)
def test_structured_output_and_forced_calls_parse(up, heading):
    command = [TOOLS / "clients/bin/python", "-c", recipe(heading, up) + STRUCTURED + USES[heading]]
    done = subprocess.run(command, capture_output=True, text=True, env=OFFLINE)
    assert done.returncode == 0, done.stderr


def test_litellms_proxy_passes_the_session_and_the_priority(up, start, tmp_path):
    config, port = tmp_path / "litellm.yaml", free_port()
    config.write_text(recipe("LiteLLM", up))
    command = [TOOLS / "clients/bin/litellm", "--config", config, "--host", "127.0.0.1", "--port", port]
    start(Process(command, env=OFFLINE | {"LITELLM_MASTER_KEY": "sk-of-this-test"}))
    wait_for(lambda: http.get(f"http://127.0.0.1:{port}/health/liveliness").is_success, 200)
    earlier = requests(up)
    body = {"model": "smol", "messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 4}
    headers = {"x-session-id": "lite", "x-warmroute-priority": "batch", "Authorization": "Bearer sk-of-this-test"}
    for _ in range(2):
        reply = http.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=body, headers=headers)
    assert reply.raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    request = second_request(up, earlier)
    assert (request["priority"], request["reason"]) == ("batch", "session")


def test_aiperf_counts_the_requests_that_the_router_does(up, smollm2, tmp_path):
    command = recipe("aiperf", up).replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(smollm2))
    before = up.get("/stats")["prompt_tokens"]
    environment = os.environ | {"PATH": f"{TOOLS}/aiperf/bin:{os.environ['PATH']}"}
    done = subprocess.run(command, shell=True, capture_output=True, text=True, env=environment, cwd=tmp_path)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    report = json.loads(next(tmp_path.rglob("profile_export_aiperf.json")).read_text())
    counted = report["request_count"]["avg"] * report["input_sequence_length"]["avg"]
    assert up.get("/stats")["prompt_tokens"] - before == pytest.approx(counted)
    assert "warmroute_" in next(tmp_path.rglob("server_metrics_export.json")).read_text()
