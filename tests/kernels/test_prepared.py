import torch
import triton
import triton.language as tl

from kcli.kernels.common.prepared import Launch
from tests.support import DEVICE


@triton.jit
def add_kernel(x_ptr, addend_ptr, out_ptr, factor, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)
    x = tl.load(x_ptr + offsets) * factor
    if addend_ptr is not None:
        x += tl.load(addend_ptr + offsets)
    tl.store(out_ptr + offsets, x)


def test_a_launch_follows_its_tensors_dtypes_alignment_and_absence():
    launch = Launch(add_kernel, (1,), SIZE=1024, factor=3)
    for dtype, start, has_addend in 2 * [
        (torch.float32, 0, True),
        (torch.float32, 1, True),
        (torch.float16, 0, True),
        (torch.float32, 0, False),
    ]:
        x = torch.randint(99, (1025,), device=DEVICE).to(dtype)[start : start + 1024]
        launch(x, x if has_addend else None, out := torch.empty_like(x))
        assert torch.equal(out, x * (3 + has_addend))
