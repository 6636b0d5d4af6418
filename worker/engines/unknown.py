"""Any other OpenAI server, such as llama.cpp. It is taken to render, pause and load adapters as vLLM does."""

from .profile import EngineProfile
from .vllm import VLLM

UNKNOWN = EngineProfile(
    name="",
    title="an unknown engine",
    chat=VLLM.chat,
    tokenize_body=VLLM.tokenize_body,
    pause_paths=VLLM.pause_paths,
    adapters=VLLM.adapters,
)
