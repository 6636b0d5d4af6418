"""Compiles the kernels for an H100 with no GPU, and prints what came out as JSON.

The backend makes its usual launches, so arguments and specialisations are the shipped ones. Triton is given a driver
that only names the target, and stops each launch once it is compiled.
"""

import json
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from worker.kernels.paged import Paging, Span
from worker.kernels.triton_attention import TritonAttention

# head size: (heads, KV heads), as in SmolLM2 135M and Llama 3 8B
HEADS = {64: (9, 3), 128: (32, 8)}


def launch_step(dtype, head_dim, spans):
    heads, kv_heads = HEADS[head_dim]
    cache = torch.empty(64, 2, 2, 16, kv_heads, head_dim, dtype=dtype)
    qkv = torch.empty(sum(span.query_tokens for span in spans), heads + 2 * kv_heads, head_dim, dtype=dtype)
    queries, keys, values = qkv.split([heads, kv_heads, kv_heads], dim=1)
    attention = TritonAttention(cache, Paging(spans, 16), heads)
    for layer in range(2):
        attention.write(layer, keys, values)
        attention.attend(layer, queries)


def main():
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    compiled, run = {}, triton.JITFunction.run

    def compile_only(function, *args, **options):
        kernel = run(function, *args, **options | {"warmup": True})
        compiled[kernel.hash] = {
            "name": kernel.name,
            "cubin_bytes": len(kernel.asm["cubin"]),
            "shared_bytes": kernel.metadata.shared,
            "tensor_cores": "mma" in kernel.asm["ptx"],
        }

    triton.JITFunction.run = compile_only
    report = {}
    for dtype in ("float16", "bfloat16"):
        for head_dim in HEADS:
            compiled.clear()
            launch_step(getattr(torch, dtype), head_dim, [Span(16, 32, [0, 1, 2]), Span(5, 1, [3])])
            launch_step(getattr(torch, dtype), head_dim, [Span(0, 1, [0])])
            launch_step(getattr(torch, dtype), head_dim, [Span(3, 700, range(44))])
            report[f"{dtype}-{head_dim}"] = list(compiled.values())
    print(json.dumps(report))


if __name__ == "__main__":
    main()
