import pytest
import torch
import triton
import triton.language as tl

from kcli.kernels.runtime.launch import Launch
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
        (torch.float32, 1, False),
    ]:
        x = torch.randint(99, (1025,), device=DEVICE).to(dtype)[start : start + 1024]
        launch(x, x if has_addend else None, out := torch.empty_like(x))
        assert torch.equal(out, x * (3 + has_addend))


@pytest.mark.gpu
def test_a_repeated_launch_takes_the_current_stream():
    launch, x = Launch(add_kernel, (1,), SIZE=1024, factor=3), torch.zeros(1024, device=DEVICE)
    launch(x, None, out := torch.empty_like(x))
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        launch(x.fill_(1), None, out)
    side.synchronize()
    assert out.eq(3).all()


@pytest.mark.gpu
@pytest.mark.parametrize("hook", ["launch_enter_hook", "launch_exit_hook"])
@pytest.mark.parametrize("in_a_chain", [True, False])
def test_a_profilers_hook_sees_every_launch_while_it_is_set(monkeypatch, hook, in_a_chain):
    launch, x, seen = Launch(add_kernel, (1,), SIZE=1024, factor=3), torch.ones(1024, device=DEVICE), []

    def listen(metadata):
        seen.append(metadata.get()["name"])

    launch(x, None, x)
    with monkeypatch.context() as patch:
        if in_a_chain:
            patch.setattr(getattr(triton.knobs.runtime, hook), "calls", [listen])
        else:
            patch.setattr(triton.knobs.runtime, hook, listen)
        launch(x, None, x)
        launch(x, None, x)
    launch(x, None, x)
    assert seen == ["add_kernel"] * 2
    assert x.eq(3**4).all()


@pytest.mark.gpu
def test_without_hooks_a_repeated_launch_skips_tritons_dispatch(monkeypatch):
    launch, x = Launch(add_kernel, (1,), SIZE=1024, factor=3), torch.ones(1024, device=DEVICE)
    launch(x, None, x)
    monkeypatch.setattr(add_kernel, "run", lambda *_, **__: pytest.fail("it was dispatched again"))
    launch(x, None, x)
    assert x.eq(9).all()
