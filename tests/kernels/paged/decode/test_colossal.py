import pytest
import torch

from kcli.kernels import flash_decoding_attention, paged_decode
from tests.kernels.paged.support import make
from tests.support import DEVICE, DTYPES


@pytest.mark.parametrize("output_shape", [None, (2, 4, 32), (2, 128)])
def test_colossalai_call(output_shape):
    inputs = make([20, 40])
    output = output_shape and inputs["q"].new_empty(output_shape)
    result = flash_decoding_attention(*inputs.values(), 16, 40, output, sm_scale=0.3, kv_group_num=2)
    assert result is output if output_shape else result.shape == (2, 128)
    assert torch.equal(result.view(2, 4, 32), paged_decode(**inputs, scale=0.3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 32}, "block_size is 32, but k_cache has pages of 16"),
        ({"kv_group_num": 1}, "kv_group_num is 1"),
        ({"q_len": 3}, "q_len is 3, which does not divide q's 2 rows"),
        ({"q_len": 0}, "q_len is 0"),
        ({"use_new_kcache_layout": True}, r"k_cache has shape .*, but must be \[6, 2, 4, 16, 8\]"),
        ({"alibi_slopes": torch.ones(2)}, r"alibi_slopes has shape \[2\], but must be \[4\]"),
        ({"output": torch.empty(2, 64)}, r"output has shape \[2, 64\], but must be \[2, 128\]"),
    ],
)
def test_colossalai_call_checks_what_it_is_told(options, message):
    with pytest.raises(ValueError, match=message):
        flash_decoding_attention(*make([20, 40]).values(), **{"block_size": 16, "kv_group_num": 2} | options)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_argument_by_position_with_the_chunked_keys(dtype):
    inputs, slopes = make([20, 40], head_dim=48, dtype=dtype, tokens=3), torch.rand(4, device=DEVICE)
    q, k_cache, *rest = inputs.values()
    x = 16 // dtype.itemsize
    chunked = k_cache.new_empty(len(k_cache), 2, 48 // x, 16, x)
    for channel in range(48):
        chunked[:, :, channel // x, :, channel % x] = k_cache[..., channel]
    transposed_q = q.flatten(0, 1).transpose(0, 1).contiguous().transpose(0, 1)
    result = flash_decoding_attention(
        transposed_q, chunked, *rest, 16, 40, None, None, None, slopes, 0.2, 2, 3, True
    )
    assert result.shape == (6, 4 * 48)
    assert torch.equal(result.view(q.shape), paged_decode(**inputs, scale=0.2, alibi_slopes=slopes))
