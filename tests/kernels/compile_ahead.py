"""Compile, without a GPU, the kernels that real calls launch.

Each line of stdin is a request: KERNEL CAPABILITY [--hot | --quick-corners | --quick]

Its answer is a line of JSON, with Triton's version and a summary of each compiled kernel. --hot leaves out
the corners, --quick-corners their machine code, and --quick all machine code.
"""

import gc
import json
import multiprocessing
import os
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import triton
from triton.runtime.cache import triton_key

from kcli import kernels
from kcli.benchmark import ceiling
from kcli.correctness.compile_worker import compile_for, leave_out_machine_code
from kcli.kernels.paged.mla.config import MlaConfig
from kcli.kernels.paged.prefill.config import PrefillConfig
from kcli.kernels.runtime import device
from kcli.kernels.runtime.config import override
from kcli.kernels.video.sparse.config import SparseConfig


def decode(dtype, head_dim, group, batch=2, page_size=16, cache_dtype=None, tokens=1):
    cache = torch.empty(4, 1, page_size, head_dim, dtype=cache_dtype or dtype)
    q = torch.empty(batch, tokens, group, head_dim, dtype=dtype)
    table = torch.empty(batch, 9, dtype=torch.int64)
    kernels.paged_decode(q, cache, cache, table[:, 0].int(), table, return_lse=group > 1)


def serve_with_every_option(dtype, cache_dtype, page_size):
    cache, table = torch.empty(4, 2, page_size, 128, dtype=cache_dtype), torch.empty(2, 9, dtype=torch.int32)
    new, each_head = torch.empty(2, 3, 2, 128, dtype=dtype), torch.empty(2)
    paged, scales = (cache, cache, table[:, 0], table), {"k_scale": 0.5, "v_scale": torch.ones(1)}
    kernels.append_kv(new, new, *paged, **scales)
    kernels.paged_decode(
        new, *paged, window_left=9, softcap=30, alibi_slopes=each_head, sinks=each_head, **scales
    )


def prefill(dtype, head_dim, page_size=16, cache_dtype=None, gluon=1, v_head_dim=None, **options):
    cache = torch.empty(4, 2, page_size, head_dim, dtype=cache_dtype or dtype)
    table = torch.empty(2, 9, dtype=torch.int32)
    starts, lengths = table[0, :3], table[0, :2]
    with override(PrefillConfig, gluon=gluon):
        kernels.paged_attention(
            torch.empty(5, 8, head_dim, dtype=dtype),
            cache,
            cache[..., :v_head_dim],
            starts,
            lengths,
            table,
            **options,
        )


def prefill_with_every_option():
    new, cache = torch.empty(5, 2, 64, dtype=bf16), torch.empty(4, 2, 48, 64, dtype=torch.float8_e4m3fn)
    kernels.write_kv(new, new, cache, cache, torch.empty(5, dtype=torch.int64))
    each_head = dict.fromkeys(("alibi_slopes", "sinks"), torch.empty(8))
    prefill(
        bf16,
        64,
        48,
        cache.dtype,
        window_left=9,
        softcap=30,
        k_scale=torch.ones(1),
        return_lse=True,
        **each_head,
    )


def padded_batch(queries, **options):
    """A contiguous cache."""
    cache, table = torch.empty(2, 2, 37, 128, dtype=bf16), torch.empty(2, 1, dtype=torch.int32)
    q, lengths = torch.empty(2 * queries, 8, 128, dtype=bf16), table[:, 0]
    if queries == 1:
        kernels.paged_decode(q, cache, cache, lengths, table, **options)
    else:
        kernels.paged_attention(
            q, cache, cache, table.new_empty(3), lengths, table, first_keys=lengths, **options
        )


def mla(dtype, heads, tokens=1, cache_dtype=None, gluon=1):
    q, table = torch.empty(64, tokens, heads, 576, dtype=dtype), torch.empty(64, 9, dtype=torch.int32)
    cache = torch.empty(4, 64, 576, dtype=cache_dtype or dtype)
    with override(MlaConfig, gluon=gluon):
        kernels.mla_decode(q, cache, table[:, 0], table, scale=0.1)


def shared_prefix(dtype, head_dim, batch):
    cache = torch.empty(4, 1, 16, head_dim, dtype=dtype)
    table = torch.empty(batch, 9, dtype=torch.int32)
    kernels.shared_prefix_decode(
        torch.empty(batch, 4, head_dim, dtype=dtype), cache, cache, table[:, 0], table, 64
    )


def merge(dtype, head_dim, states, fp8, heads=3):
    outputs, lses = torch.empty(states, 5, heads, head_dim, dtype=dtype), torch.empty(states, heads, 5)
    out, lse = kernels.merge_states(outputs, lses, base2=fp8)
    out, lse, scale = (out.to(torch.float8_e4m3fn), None, torch.ones(1)) if fp8 else (out, lse, None)
    kernels.merge_attn_states(out, outputs[0], lses[0], outputs[1], lses[1], lse, 3, scale)


def mta(dtype, length, channels, kernel_size, **options):
    module = kernels.MultiTokenAttention(
        channels, channels, kernel_size, padding=kernel_size // 2, dtype=dtype, **options
    )
    out = module(torch.empty(1, channels, length, length, dtype=dtype, requires_grad=True))
    out.backward(out.detach())


def mta_layer(dtype, heads, head_dim, doc_ids=None, **options):
    q = torch.empty(1, heads, 64, head_dim, dtype=dtype, requires_grad=True)
    layer = kernels.MTAAttention(heads, head_dim, gated_norm=False, dtype=dtype, **options)
    layer(q, q, q, doc_ids).backward(q.detach())


@torch.no_grad()
def mta_step(dtype, heads, head_dim):
    q = torch.empty(1, heads, 1, head_dim, dtype=dtype)
    kernels.MTAAttention(heads, head_dim, gated_norm=False, dtype=dtype)(
        q, q, q, cache=kernels.MTACache(4096)
    )


def video(dtype, grid, head_dim, moment):
    q = torch.empty(1, 20_000, 1, head_dim, dtype=dtype)
    layout = kernels.reblock(q, q, grid, moment=moment)
    with override(SparseConfig, gluon=0):
        kernels.sparse_attention(q, q, q, layout)
    kernels.video_attention(q, q, q, grid, layout=layout)


def video_with_every_option():
    q, key_lens = torch.empty(1, 200, 2, 64, dtype=fp16), torch.empty(1, dtype=torch.int64)
    kernels.video_attention(q, q, q, (2, 8, 8), max_error=0, key_lens=key_lens, return_lse=True)


bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32
KEY_MASK = torch.empty(2, 37, dtype=torch.bool)

# A kernel's named calls are its hot paths, which test_compile.py holds to budgets. The others are corners.
CALLS = {
    "decode": [
        ("GQA", lambda: decode(bf16, 128, 4)),
        ("fp8", lambda: decode(bf16, 128, 4, batch=64, cache_dtype=torch.float8_e4m3fn)),
        ("large batch", lambda: decode(fp16, 128, 1, batch=200)),
        ("several tokens", lambda: decode(bf16, 128, 4, tokens=4)),
        ("key mask", lambda: padded_batch(1, key_mask=KEY_MASK)),
        (None, lambda: decode(bf16, 256, 128, batch=64)),
        (None, lambda: decode(bf16, 16, 70, page_size=5)),
        (None, lambda: decode(fp32, 256, 7)),
        (None, lambda: decode(bf16, 512, 128)),
        (None, lambda: decode(fp32, 512, 7)),
        (None, lambda: decode(fp32, 40, 64)),
        (None, lambda: serve_with_every_option(bf16, torch.float8_e4m3fn, page_size=3)),
    ],
    "prefill": [
        ("chosen", lambda: prefill(bf16, 128)),
        ("plain Triton", lambda: prefill(bf16, 128, gluon=0)),
        (None, prefill_with_every_option),
        (None, lambda: padded_batch(5)),
        (None, lambda: padded_batch(5, key_mask=KEY_MASK)),
        (None, lambda: prefill(fp16, 256, gluon=0)),
        (None, lambda: prefill(fp32, 256)),
        (None, lambda: prefill(bf16, 512)),
        (None, lambda: prefill(fp32, 512)),
        (None, lambda: prefill(bf16, 192, v_head_dim=128, batch_invariant=True)),
    ],
    "mla": [
        ("chosen", lambda: mla(bf16, 128, tokens=2)),
        (None, lambda: mla(bf16, 128, tokens=2, gluon=0)),
        (None, lambda: mla(bf16, 40, cache_dtype=torch.float8_e4m3fn)),
        (None, lambda: mla(fp32, 16, tokens=2)),
    ],
    "shared-prefix": [
        ("plain", lambda: shared_prefix(fp16, 128, 64)),
        (None, lambda: shared_prefix(bf16, 256, 64)),
        (None, lambda: shared_prefix(fp32, 64, 64)),
        (None, lambda: shared_prefix(fp32, 256, 2)),
    ],
    "merge": [
        ("plain", lambda: merge(bf16, 128, 8, fp8=False, heads=32)),
        ("many states", lambda: merge(bf16, 128, 64, fp8=True, heads=32)),
        (None, lambda: merge(fp32, 3000, 40, fp8=False)),
        (None, lambda: merge(fp16, 1, 40, fp8=False)),
    ],
    "mta": [
        ("plain", lambda: mta(bf16, 1024, 4, 3)),
        ("odd length", lambda: mta(bf16, 1023, 4, 3)),
        (None, lambda: mta(fp16, 32, 2, 8)),
        (None, lambda: mta(fp16, 1, 1, 1)),
        (None, lambda: mta(fp32, 32, 3, 11)),
        (None, lambda: mta(bf16, 32, 16, 3, stride=2, dilation=2, sparse=True)),
    ],
    "mta-attention": [
        ("plain", lambda: mta_layer(bf16, 16, 96)),
        ("documents", lambda: mta_layer(bf16, 16, 96, torch.empty(1, 64, dtype=torch.int64))),
        ("step", lambda: mta_step(bf16, 16, 96)),
        (None, lambda: mta_layer(bf16, 64, 256)),
        (None, lambda: mta_layer(fp16, 64, 256, conv_size=(2, 3))),
        (None, lambda: mta_layer(fp32, 32, 256, pre_conv=False, post_conv=False)),
    ],
    "video": [
        ("plain", lambda: video(bf16, (11, 33, 45), 128, "raw")),
        (None, video_with_every_option),
        (None, lambda: video(fp32, (2, 8, 8), 128, "unit")),
        (None, lambda: ceiling.read_kernel[(1,)](torch.empty(4096), torch.empty(1), BLOCK=4096)),
    ],
}


def compile_calls(calls, capability, quick_corners=False):
    compile_for(capability)
    # As vLLM does: the constants must then go into JSON.
    triton.knobs.runtime.jit_post_compile_hook = lambda **_: None
    device.stand_in = device.StandIn(divmod(capability, 10), sms=132)

    summarise = runpy.run_path(str(Path(__file__).with_name("machine_code.py")))["summarise"]
    launch, compiled = triton.JITFunction.run, {}

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = launch(self, *args, grid=grid, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    for label, call in calls:
        if quick_corners and not label:  # which follow the hot paths
            leave_out_machine_code()
            quick_corners = False
        call()
        for kernel in compiled.values():
            yield summarise(kernel, with_costs=bool(label) and capability == 90) | {"call": label}
        compiled.clear()


def answer(kernel, capability, *options):
    chosen = [(label, call) for label, call in CALLS[kernel] if label or "--hot" not in options]
    if "--quick" in options:
        leave_out_machine_code()
    summaries = list(compile_calls(chosen, int(capability), "--quick-corners" in options))
    return {"triton": triton.__version__, "kernels": summaries}


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the compiler prints is no answer
    triton_key()  # which hashes the whole compiler
    gc.freeze()  # or every full collection walks all that the imports made
    for request in sys.stdin:
        # A fork saves the imports' seconds, and keeps one request's patches from the next.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
            print(json.dumps(fork.submit(answer, *request.split()).result()), file=answers, flush=True)
    gc.unfreeze()  # or Triton's bindings report leaks at exit
