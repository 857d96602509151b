"""What `verify` finds in Triton kernels: also without a GPU, and under each autotuned config."""

import dataclasses
import re
import threading

import pytest
import torch
import triton
import triton.language as tl

from tests.kcli import toy

PLAIN_GLOBAL = 2.0


@triton.jit
def double_kernel(x_ptr, out_ptr, count, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK < 4096)
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    if FAULT == "pointer table":
        x_ptr = tl.load(x_ptr).to(out_ptr.dtype)
    if FAULT == "load before":
        tl.load(x_ptr - 1)
    x = tl.load(x_ptr + offsets, mask=None if FAULT == "load" else inside)
    if FAULT == "atomic":
        tl.atomic_add(out_ptr + offsets, x)
    if FAULT == "global":
        x *= PLAIN_GLOBAL / 2
    if FAULT == "one config" and BLOCK == 64:
        x *= 2
    tl.store(out_ptr + offsets, 2 * x, mask=None if FAULT == "store" else inside)


def doubling(fault, kernel=double_kernel, **options):
    def provider(x):
        out = torch.empty_like(x)
        source = torch.tensor([x.data_ptr()], device=x.device) if fault == "pointer table" else x
        kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](
            source, out, x.numel(), fault, **options
        )
        return out

    return provider


def plugin(provider, **changes):
    return toy.plugin(
        {"ours": provider}, **{"reference": lambda x: 2 * x, "verify_cases": [toy.Case(3, 50)]} | changes
    )


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("load", r"load at test_triton.py:\d+ is outside .* 1 element\(s\) past the end of x_ptr"),
        ("load before", "1 element.* before the start of x_ptr"),
        ("store", "store at .* past the end of out_ptr"),
        ("atomic", "atomic at .* past the end of out_ptr"),
    ],
)
def test_an_access_outside_the_tensors_is_named_with_its_case(verify, without_compiling, fault, reason):
    check = verify(plugin(doubling(fault, BLOCK=128)))
    assert (check["status"], check["case"]) == ("wrong", "rows=3 width=50")
    assert re.search(reason, check["reason"])


@triton.jit
def square_kernel(x_ptr, out_ptr, SIDE: tl.constexpr, PRECISION: tl.constexpr):
    offsets = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)
    x = tl.load(x_ptr + offsets)
    tl.store(out_ptr + offsets, tl.dot(x, x, input_precision=PRECISION))


def squaring(precision, side=32):
    def provider(x):
        square_kernel[(1,)](x, out := torch.empty_like(x), side, precision)
        return out

    return provider


@pytest.mark.parametrize(("precision", "status"), [(None, "wrong"), ("ieee", "ok"), ("tf32x3", "ok")])
def test_a_product_in_tf32_fails_on_any_device(verify, without_compiling, precision, status):
    assert (
        verify(plugin(squaring(precision), reference=lambda x: x @ x), "--rows 32 --width 32")["status"]
        == status
    )


@pytest.mark.no_gpu
def test_what_the_interpreter_ran_is_compiled(install, kcli):
    def with_a_lock(x):
        double_kernel[(1,)](x, out := torch.empty_like(x), x.numel(), None, 256, lock=threading.Lock())
        return out

    def too_large(x):
        squaring("ieee", 256)(x.new_zeros(256, 256))
        return 2 * x

    providers = {fault: doubling(fault, BLOCK=128) for fault in ("none", "pointer table", "global")}
    providers |= {"option": doubling(None, BLOCK=128, num_wraps=4), "large": too_large, "lock": with_a_lock}
    install(toy=dataclasses.replace(plugin(print), providers=providers))
    result = kcli("verify toy --format json --provider", ",".join(providers))
    statuses, reasons = zip(*((check["status"], check["reason"]) for check in result.records), strict=True)
    assert (result.code, statuses) == (1, ("ok", "ok", "crashed", "crashed", "crashed", "ok"))
    assert reasons[:2] == (None, None)
    for reason, cause in zip(
        reasons[2:], ("PLAIN_GLOBAL", "num_wraps", "shared memory", "not compiled"), strict=True
    ):
        assert cause in reason


def tuned(fault):
    configs = [triton.Config({"BLOCK": block}) for block in (32, 4096, 128, 64)]
    return doubling(fault, triton.autotune(configs, key=["count"])(double_kernel))


def test_each_autotuned_config_is_checked(verify, without_compiling):
    assert verify(plugin(tuned(None)))["status"] == "ok"
    check = verify(plugin(tuned("one config")))
    assert (check["status"], "double_kernel had BLOCK=64" in check["reason"]) == ("wrong", True)


@pytest.mark.no_gpu
def test_an_autotuned_kernel_is_not_timed_without_a_gpu(bench):
    assert bench(plugin(tuned(None)))[1]["ours"]["status"] == "skipped"
