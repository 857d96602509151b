"""A kernel that is launched early must still see all that the kernel before it writes."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, globaltimer

from kcli import kernels
from kcli.kernels.runtime.device import is_hopper_or_later
from tests.kernels.paged.support import make
from tests.support import DEVICE


@triton.jit
def write_late(target_ptr, source_ptr, SIZE: tl.constexpr):
    """Lets the next kernel start at once, and copies 5 ms later."""
    gdc_launch_dependents()
    end = globaltimer() + 5_000_000
    while globaltimer() < end:
        pass
    offsets = tl.arange(0, SIZE)
    tl.store(target_ptr + offsets, tl.load(source_ptr + offsets))


def merge_pair(x, lse, cache):
    out = torch.empty_like(x)
    kernels.merge_attn_states(out, x, lse, x, lse)
    return out


def convolve(x, lse, cache):
    scores, weight = x.view(1, -1, 8, 8)[:, :2], x.view(-1)[:36].view(2, 2, 3, 3)
    return kernels.multi_token_attention(scores, weight, padding=2)


def attend(x, lse, cache):
    q, weights = x[None], x.view(-1)
    conv, mix = weights[:24].view(4, 1, 2, 3), weights[:16].view(4, 4)
    return kernels.mta_attention(q, q, q, pre_conv=conv, pre_mix=mix, post_conv=conv, post_mix=mix)


def append(x, lse, cache):
    kernels.append_kv(x[:, :2], x[:, 2:], **cache)
    return cache["k_cache"].clone()


def write(x, lse, cache):
    kernels.write_kv(x[:, :2], x[:, 2:], cache["k_cache"], cache["v_cache"], STARTS[:4])
    return cache["k_cache"].clone()


def latent(x, lse, cache):
    rows, paging = cache["k_cache"].view(-1, 16, 256), (cache["seq_lens"][:1], PAGES)
    return kernels.mla_decode(x.view(1, 2, 256), rows, *paging, scale=0.1, latent_dim=256)


STARTS = torch.arange(5, device=DEVICE)
PAGES = torch.arange(32, device=DEVICE)[None]
CALLS = {
    "append_kv": append,
    "merge_attn_states": merge_pair,
    "merge_states": lambda x, lse, cache: kernels.merge_states(x[None], lse[None])[0],
    "mla_decode": latent,
    "mta_attention": attend,
    "multi_token_attention": convolve,
    "paged_attention": lambda x, lse, cache: kernels.paged_attention(x, cu_seqlens_q=STARTS, **cache),
    "paged_decode": lambda x, lse, cache: kernels.paged_decode(x, **cache),
    "shared_prefix_decode": lambda x, lse, cache: kernels.shared_prefix_decode(x, **cache, prefix_len=256),
    "write_kv": write,
}


@pytest.mark.gpu
@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_a_kernel_waits_for_a_late_write(name, captured):
    if not is_hopper_or_later(DEVICE):
        pytest.skip("launches do not overlap on this GPU")
    cache, lse = make([500] * 4), torch.zeros(4, 4, device=DEVICE)
    source = cache.pop("q")
    expected, x = CALLS[name](source, lse, cache), torch.empty_like(source)

    def run():
        x.zero_()
        write_late[(1,)](x, source, source.numel())
        return CALLS[name](x, lse, cache)

    result = run()
    if captured:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = run()
        graph.replay()
    assert torch.equal(result, expected)
