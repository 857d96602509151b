import torch
from torch.nn import functional as F

from kcli.kernels import BlockLayout
from kcli.references.video.reblock import layout_of
from tests.support import DEVICE

ON_GPU = DEVICE.type == "cuda"


def video(video_len, context=0, batch=1, heads=1, head_dim=64, dtype=torch.float16):
    """q, k, v and a random layout."""
    q, k, v = torch.randn(3, batch, video_len + context, heads, head_dim).to(DEVICE, dtype)
    perms = torch.rand(2, batch, heads, video_len).to(DEVICE).argsort()
    return 2 * q + 1, k, v, BlockLayout(*layout_of(*perms))


def dense(*inputs, **options):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        heads_first = (x.transpose(1, 2) for x in inputs)
        return F.scaled_dot_product_attention(*heads_first, enable_gqa=True, **options).transpose(1, 2)
