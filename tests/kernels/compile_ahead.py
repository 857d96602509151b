"""Compile, without a GPU, the kernels that real calls launch. Usage: compile_ahead.py CAPABILITY

Prints each compiled kernel's name and shared memory as JSON.
"""

import contextlib
import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from kcli import kernels
from kcli.benchmark import ceiling
from kcli.kernels.common import launch as launching

compiled = []
launch = triton.JITFunction.run


def compile_only(self, *args, grid, warmup, **kwargs):
    kernel = launch(self, *args, grid=grid, warmup=True, **kwargs)
    compiled.append(
        {"name": kernel.name, "shared": kernel.metadata.shared, "mma": "mma" in kernel.asm["ptx"]}
    )


def decode(dtype, head_dim, group, batch=2, page_size=16):
    cache = torch.empty(4, 1, page_size, head_dim, dtype=dtype)
    q, table = torch.empty(batch, group, head_dim, dtype=dtype), torch.empty(batch, 9, dtype=torch.int64)
    kernels.paged_decode(q, cache, cache, table[:, 0].int(), table, return_lse=group > 1)


def serve_with_every_option(dtype, cache_dtype, page_size):
    cache, table = torch.empty(4, 2, page_size, 128, dtype=cache_dtype), torch.empty(2, 9, dtype=torch.int32)
    new, each_head = torch.empty(2, 3, 2, 128, dtype=dtype), torch.empty(2)
    paged, scales = (cache, cache, table[:, 0], table), {"k_scale": 0.5, "v_scale": torch.ones(1)}
    kernels.append_kv(new, new, *paged, **scales)
    kernels.paged_decode(
        new, *paged, window_left=9, softcap=30, alibi_slopes=each_head, sinks=each_head, **scales
    )


def shared_prefix(dtype, head_dim, batch):
    cache = torch.empty(4, 1, 16, head_dim, dtype=dtype)
    table = torch.empty(batch, 9, dtype=torch.int32)
    kernels.shared_prefix_decode(
        torch.empty(batch, 4, head_dim, dtype=dtype), cache, cache, table[:, 0], table, 64
    )


def merge(dtype, head_dim, states, fp8):
    outputs, lses = torch.empty(states, 5, 3, head_dim, dtype=dtype), torch.empty(states, 3, 5)
    out, lse = kernels.merge_states(outputs, lses, base2=fp8)
    out, lse, scale = (out.to(torch.float8_e4m3fn), None, torch.ones(1)) if fp8 else (out, lse, None)
    kernels.merge_attn_states(out, outputs[0], lses[0], outputs[1], lses[1], lse, 3, scale)


def mta(dtype, length, channels, kernel_size, **options):
    module = kernels.MultiTokenAttention(
        channels, channels, kernel_size, padding=kernel_size // 2, causal_conv=True, dtype=dtype, **options
    )
    out = module(torch.empty(1, channels, length, length, dtype=dtype, requires_grad=True))
    out.backward(out.detach())


def mta_layer(dtype, heads, head_dim, **options):
    q = torch.empty(1, heads, 64, head_dim, dtype=dtype, requires_grad=True)
    layer = kernels.MTAAttention(heads, head_dim, gated_norm=False, dtype=dtype, **options)
    layer(q, q, q).backward(q.detach())


def video(dtype, grid, head_dim, moment):
    q = torch.empty(1, 20_000, 1, head_dim, dtype=dtype)
    kernels.sparse_attention(q, q, q, kernels.reblock(q, q, grid, moment=moment))


if __name__ == "__main__":
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    triton.JITFunction.run = compile_only
    launching._capability = lambda device: divmod(target.arch, 10)
    for name, module in list(sys.modules.items()):
        if name.startswith("kcli.kernels."):
            module.launch_guard = lambda name, tensor: contextlib.nullcontext()

    decode(torch.float16, 128, 1, batch=200)
    decode(torch.bfloat16, 256, 128, batch=64)
    decode(torch.bfloat16, 16, 70, page_size=5)
    decode(torch.float32, 256, 7)
    decode(torch.float32, 40, 64)
    serve_with_every_option(torch.bfloat16, torch.float8_e4m3fn, page_size=3)
    shared_prefix(torch.float16, 128, 64)
    shared_prefix(torch.bfloat16, 256, 64)
    shared_prefix(torch.float32, 64, 64)
    shared_prefix(torch.float32, 256, 2)
    merge(torch.bfloat16, 128, 2, fp8=True)
    merge(torch.float32, 3000, 40, fp8=False)
    merge(torch.float16, 1, 40, fp8=False)
    mta(torch.bfloat16, 1024, 4, 3)
    mta(torch.float16, 32, 2, 8)
    mta(torch.float16, 1, 1, 1)
    mta(torch.float32, 32, 3, 11)
    mta(torch.bfloat16, 32, 16, 3, stride=2, dilation=2, sparse=True)
    mta_layer(torch.bfloat16, 64, 256)
    mta_layer(torch.float32, 32, 256, pre_conv=False, post_conv=False)
    video(torch.bfloat16, (11, 33, 45), 128, "raw")
    video(torch.float32, (2, 8, 8), 128, "unit")
    ceiling.read_kernel[(1,)](torch.empty(4096), torch.empty(1), BLOCK=4096)
    print(json.dumps(compiled))
