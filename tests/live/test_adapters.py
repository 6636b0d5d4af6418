"""A real engine gets the fleet file's LoRA adapter, and gets it again after a restart."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.live.engines import MODEL_NAME, Vllm
from tests.support.processes import Router, wait_for
from tests.support.rollouts import write_fleet

RANK = 8


def write_adapter(model, folder):
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 64, "target_modules": ["o_proj"], "bias": "none"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    weights, generator = {}, torch.Generator().manual_seed(0)
    for name, weight in (each for file in model.glob("*.safetensors") for each in load_file(file).items()):
        if name.endswith("o_proj.weight"):
            stem = f"base_model.model.{name.removesuffix('.weight')}"
            weights[f"{stem}.lora_A.weight"] = torch.randn(RANK, weight.shape[1], generator=generator)
            weights[f"{stem}.lora_B.weight"] = torch.randn(weight.shape[0], RANK, generator=generator)
    save_file(weights, folder / "adapter_model.safetensors")
    return folder


@pytest.mark.vllm
@pytest.mark.timeout(1200)
def test_an_adapter_is_loaded_again_after_a_restart(start, model, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    engine = start(Vllm(model, 32, "--enable-lora", "--max-lora-rank", RANK, "--dtype", "bfloat16"))
    spec = {"name": MODEL_NAME, "source": str(model), "pools": [{"urls": [engine.url]}], "wait_for_workers_s": 100}
    adapters = [{"name": "tuned", "path": str(write_adapter(model, tmp_path))}]
    router = start(Router("--config", write_fleet(tmp_path / "fleet.yaml", spec | {"adapters": adapters})))

    def answer(name):
        reply = router.complete("Name a river.", model=name, max_tokens=8)
        assert reply.status_code == 200, (reply.text, router.get("/adapters"))
        return reply.json()["choices"][0]["text"]

    engine.ready()
    tuned = answer("tuned")
    assert tuned != answer(MODEL_NAME)
    engine.kill()
    wait_for(lambda: router.get("/adapters")["adapters"][0]["workers"] == [])
    engine.start()
    engine.ready()
    assert answer("tuned") == tuned
    router.cli("apply", write_fleet(tmp_path / "next.yaml", spec))
    wait_for(lambda: [card["id"] for card in engine.get("/v1/models").json()["data"]] == [MODEL_NAME])
