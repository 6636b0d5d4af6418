"""Compiles the kernels for a card with no GPU, and prints what came out as JSON.

The backend makes its usual launches, so arguments and specialisations are the shipped ones. Triton is given a driver
that only names the target, and stops each launch once it is compiled.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from worker.engine.plan import Chunk, Sampling
from worker.kernels.paged import Batch, Norm, Paging, Rotation
from worker.kernels.tiling import Card
from worker.kernels.triton_kernels import TritonKernels, fused_draw
from worker.model.sampler import sample

# head size: (heads, KV heads, hidden size, MLP size), as in SmolLM2 135M and Llama 3 8B
SHAPES = {64: (9, 3, 576, 1536), 128: (32, 8, 4096, 14336)}
# Steps of (cached, new) tokens, with odd and even counts of everything that a launch is told.
STEPS = [[(16, 32), (5, 1)], [(0, 1)], [(3, 700)], [(900, 7), (9, 1), (70, 1)], [(3, 1)] * 200, [(800, 256)]]


def launch_step(card, dtype, head_dim, shapes):
    heads, kv_heads, hidden_size, mlp_size = SHAPES[head_dim]
    paging = Paging([Chunk([0] * new, cached, range(70), None) for cached, new in shapes], 16)
    cache = torch.empty(70, 17, 2, 16, kv_heads, head_dim, dtype=dtype)
    kernels = TritonKernels(card, cache, paging, Batch.upload(paging, cache.device), heads)

    def rows(*shape):
        return cache.new_empty(len(paging.tokens), *shape)

    rotation = Rotation(rows(1, head_dim), rows(1, head_dim))
    for layer, head_norm in ((0, None), (1, Norm(cache.new_empty(heads + kv_heads, head_dim), 1e-6)), (16, None)):
        kernels.attend(layer, kernels.write(layer, rows(heads + 2 * kv_heads, head_dim), rotation, head_norm))
    kernels.add_norm(rows(hidden_size), rows(hidden_size), Norm(cache.new_empty(hidden_size), 1e-5))
    kernels.gate(rows(2 * mlp_size))
    kernels.fix(prefills=8)
    kernels.attend(3, rows(heads, head_dim))
    sample(torch.empty(len(shapes), 151936), [Sampling()] * len(shapes), range(len(shapes)), fused_draw)


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    resources = {name: int(amount) for name, amount in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    return {
        "name": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "registers": resources["REG"],
        "spilled_bytes": resources["STACK"] + resources["LOCAL"],
        "tensor_cores": bool(re.search(r"\b(mma\.sync|wgmma\.mma_async)", kernel.asm["ptx"])),
        "pipelined": "cp.async.cg" in kernel.asm["ptx"],  # loads of 16 bytes that run ahead of their use
        "copies_left_in_flight": max(
            map(int, re.findall(r"cp\.async\.wait_group\s+(\d+)", kernel.asm["ptx"])), default=0
        ),
        "warps": kernel.metadata.num_warps,
    }


def main(capability, dtype, head_dim):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    compiled, run = {}, triton.JITFunction.run

    def compile_only(function, *args, **options):
        kernel = run(function, *args, **options | {"warmup": True})
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    for shapes in STEPS:
        launch_step(Card(capability, 132), dtype, head_dim, shapes)
    print(json.dumps([describe(kernel) for kernel in compiled.values()]))


if __name__ == "__main__":
    main(int(sys.argv[1]), getattr(torch, sys.argv[2]), int(sys.argv[3]))
