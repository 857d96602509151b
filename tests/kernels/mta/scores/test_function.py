import random
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kcli import references
from kcli.kernels import MultiTokenAttention, multi_token_attention
from kcli.kernels.mta.scores import passes
from kcli.kernels.mta.scores.config import GemmConfig
from kcli.kernels.runtime.config import override
from kcli.references.mta.scores import future_keys
from tests.kernels.mta.scores.support import check, forward_and_backward, make
from tests.support import DEVICE, DTYPES, assert_right, scrambled, upcast


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(6))
def test_random_shapes_and_strides(seed, dtype):
    rng = random.Random(seed)
    groups, rows, pad = rng.randint(1, 2), rng.randint(1, 6), rng.randint(0, 4)
    wider = rng.randint(0, 4)  # as much more padding as the kernel is wider keeps the output square
    channels = groups * rng.randint(1, 3), groups * rng.randint(1, 3)
    tensors = make(rng.randint(6, 30), channels, (rows, rows + 2 * wider), groups, rng.randint(1, 2), dtype)
    check(
        [scrambled(tensor, rng) for tensor in tensors],
        lambda incoming: scrambled(incoming, rng),
        padding=(pad, pad + wider),
        groups=groups,
        causal_conv=rng.random() < 0.5,
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_steps_dilations_and_normalisers(seed):
    rng = random.Random(seed)
    while True:
        length, groups = rng.randint(2, 24), rng.randint(1, 2)
        kernel, stride, dilation, padding = (
            (rng.randint(*bounds), rng.randint(*bounds)) for bounds in ((1, 4), (1, 3), (1, 3), (0, 5))
        )
        rows, cols = (
            (length + 2 * padding[axis] - dilation[axis] * (kernel[axis] - 1) - 1) // stride[axis] + 1
            for axis in (0, 1)
        )
        if rows == cols > 1:
            break
    tensors = make(length, (groups * rng.randint(1, 2), groups * rng.randint(1, 2)), kernel, groups)
    check(
        [scrambled(tensor, rng) for tensor in tensors], stride=stride, padding=padding, dilation=dilation,
        groups=groups, sparse=seed % 3 == 0, causal_conv=rng.random() < 0.5,
    )  # fmt: skip


@pytest.mark.parametrize("causal_conv", [False, True])
@pytest.mark.parametrize("length", [2, 8])
def test_a_stride_that_leaves_a_row_over(length, causal_conv):
    check(make(length), stride=2, causal_conv=causal_conv)


@pytest.mark.parametrize(
    ("length", "channels", "kernel", "padding"),
    [
        (1, (2, 2), (3, 3), 1),
        (5, (2, 3), (3, 5), (1, 2)),
        (9, (2, 2), (4, 4), 2),
        (3, (1, 1), (1, 1), 9),
        (4, (3, 70), (2, 2), 0),
        (4, (35, 1), (3, 3), 1),
        (20, (1, 1), (1, 19), (0, 9)),
        (144, (1, 1), (3, 3), 1),
        pytest.param(1000, (2, 2), (3, 3), 1, marks=pytest.mark.gpu),
    ],
)
def test_hard_shapes(length, channels, kernel, padding):
    check(make(length, channels, kernel, dtype=torch.float16), padding=padding, causal_conv=False)


@pytest.mark.parametrize("sparse", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_long_rows_are_split_among_ctas(sparse):
    check(make(528, (1, 1), (1, 2)), dilation=2, padding=(0, 1), sparse=sparse)


@pytest.mark.parametrize(("block_m", "block_k"), [(16, 16), (16, 32), (32, 32)])
def test_the_tiles_that_a_gpu_takes(block_m, block_k):
    with override(GemmConfig, block_m=block_m, block_k=block_k):
        check(make(7, (5, 18), (2, 2), dtype=torch.float16))


@pytest.mark.parametrize("dtype", DTYPES)
def test_sparsemax_gives_a_tie_with_the_threshold_no_gradient(dtype):
    scores = torch.tensor([0.5, 0.0, -0.25, -3.0], dtype=dtype, device=DEVICE).repeat(1, 1, 4, 1)
    incoming = torch.tensor([3.0, 1.0, 8.0, 8.0], device=DEVICE).expand_as(scores)
    identity = [scores.new_ones(1, 1, 1, 1), scores.new_zeros(1)]
    out, grad, *_ = forward_and_backward(
        multi_token_attention, [scores, *identity], incoming, padding=0, sparse=True
    )
    assert out[0, 0, 3].tolist() == [0.75, 0.25, 0, 0]
    assert grad[0, 0, 3].tolist() == [1, -1, 0, 0]


@pytest.mark.parametrize("spread", [0, 0.01, 30])
def test_sparsemax_from_a_full_support_to_a_single_key(spread):
    scores, *parameters = make(20, (1, 1))
    check([scores * spread, *parameters], sparse=True)


@pytest.mark.parametrize("sparse", [False, True])
def test_nan_above_the_diagonal_has_no_effect(sparse):
    scores, *parameters = make(12)
    incoming, future = torch.randn_like(scores), future_keys(scores)
    results = [
        forward_and_backward(
            multi_token_attention,
            [scores.masked_fill(future, filler), *parameters],
            incoming.masked_fill(future, filler),
            sparse=sparse,
        )
        for filler in (0, torch.nan)
    ]
    assert all(map(torch.equal, *results))


def spoilt_rows(matrix):
    return (~matrix.isfinite()).any(3).any(1)[0].nonzero().flatten().tolist()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("value", "sparse"), [(torch.nan, False), (torch.inf, False), (torch.nan, True)])
def test_a_bad_score_spoils_only_the_rows_whose_window_holds_it(value, sparse, dtype):
    tensors = make(48, dtype=dtype)
    incoming = torch.randn_like(tensors[0])
    _, clean_grad, *_ = forward_and_backward(multi_token_attention, tensors, incoming, sparse=sparse)
    tensors[0][0, 1, 30, 7] = value
    out, grad, *_ = forward_and_backward(multi_token_attention, tensors, incoming, sparse=sparse)
    assert spoilt_rows(out) == [30, 31, 32]
    assert torch.equal(grad[:, :, :30], clean_grad[:, :, :30])
    assert set(spoilt_rows(grad)) <= {30}
    assert_matches_reference(out, tensors, padding=1, sparse=sparse)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_incoming_gradient_spoils_only_the_rows_that_its_output_read(value, dtype):
    tensors = make(48, dtype=dtype)
    incoming = torch.randn_like(tensors[0])
    incoming[0, 1, 30, 7] = value
    _, grad, *_ = forward_and_backward(multi_token_attention, tensors, incoming)
    assert spoilt_rows(grad) == [28, 29, 30]
    truth, yardstick = (
        forward_and_backward(references.multi_token_attention, given, incoming.nan_to_num(0, 0))[1]
        for given in (map(upcast, tensors), tensors)
    )
    assert_right(*([x[:, :, [*range(28), *range(31, 48)]]] for x in (grad, truth, yardstick)))


@pytest.mark.parametrize(
    ("length", "channels", "kernel", "options"),
    [
        (12, (4, 2), (3, 3), {"padding": 1, "groups": 2, "causal_conv": False}),
        (14, (1, 2), (2, 2), {"padding": 1, "stride": 2, "dilation": 3}),
        (12, (1, 1), (1, 11), {"padding": (0, 5)}),
        pytest.param(1024, (4, 4), (3, 3), {"padding": 1}, marks=pytest.mark.gpu),
        pytest.param(600, (20, 40), (3, 3), {"padding": 1}, marks=pytest.mark.gpu),
    ],
)
def test_the_rows_beside_a_nan_stay_right(length, channels, kernel, options):
    tensors = make(length, channels, kernel, options.get("groups", 1), dtype=torch.float16)
    tensors[0][0, 0, length // 2 + 1, 2] = torch.nan
    out = multi_token_attention(*tensors, **options)
    assert 0 < len(spoilt_rows(out)) <= kernel[0]
    assert_matches_reference(out, tensors, **options)


def assert_matches_reference(out, tensors, **options):
    """On the CPU, and without its libraries: a fast convolution spreads NaN beyond the window too."""
    with torch.backends.mkldnn.flags(enabled=False):
        truth, yardstick = (
            references.multi_token_attention(*(tensor.cpu().to(dtype) for tensor in tensors), **options)
            for dtype in (torch.float64, torch.float32)
        )
    assert_right([out.cpu()], [truth], [yardstick.to(out.dtype)])


@pytest.mark.parametrize("sparse", [False, True])
def test_rows_of_minus_infinity_and_of_huge_scores(sparse):
    tensors = make(12)
    tensors[0][:, :, 3] = tensors[0][:, :, 7, :5] = -torch.inf
    tensors[0][:, :, 5] = torch.finfo(torch.float32).min
    tensors[0][:, :, 9] += 1e5
    check(tensors, sparse=sparse)


@pytest.mark.parametrize(("causal_conv", "first_changed"), [(True, 5), (False, 4)])
def test_which_rows_a_query_reaches(causal_conv, first_changed):
    tensors = make(10)
    before = multi_token_attention(*tensors, padding=1, causal_conv=causal_conv)
    tensors[0][:, :, 5] *= 3
    changed = multi_token_attention(*tensors, padding=1, causal_conv=causal_conv) != before
    assert changed.any(3).any(1)[0].tolist().index(True) == first_changed


def test_an_expanded_incoming_gradient():
    check(make(9), lambda incoming: incoming[:1, :1, :1, :1].expand_as(incoming))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("wanted", range(3))
def test_a_single_gradient_equals_its_place_among_all(wanted, sparse):
    tensors = make(9)
    everything = forward_and_backward(
        multi_token_attention, tensors, torch.ones_like(tensors[0]), sparse=sparse
    )
    tensors[wanted].requires_grad_()
    out = multi_token_attention(*tensors, padding=1, sparse=sparse, causal_conv=True)
    out.backward(torch.ones_like(out))
    assert torch.equal(tensors[wanted].grad, everything[1 + wanted])


def test_a_frozen_input_costs_no_gradient(monkeypatch):
    scores, weight, bias = make(9)
    plan = passes._plan_backward
    monkeypatch.setattr(passes, "_plan_backward", lambda *given: plan(*given)._replace(convolve=None))
    multi_token_attention(scores, weight.requires_grad_(), bias, padding=2).sum().backward()
    assert weight.grad.any()


def test_an_empty_batch():
    tensors = make(5, batch=0)
    out, grad_scores, grad_weight, grad_bias = forward_and_backward(
        multi_token_attention, tensors, tensors[0]
    )
    assert out.shape == grad_scores.shape == (0, 2, 5, 5)
    assert not grad_weight.any() and not grad_bias.any()


def test_it_is_fused_and_saves_no_matrix_but_the_scores():
    operations, saved = set(), []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            operations.add(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    tensors = make(24)
    with Spy(), torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        forward_and_backward(multi_token_attention, tensors, tensors[0])
    assert "new_empty" in operations
    assert not [name for name in operations if re.search("conv|softmax|mask|tri[lu]|where|mm", name)]
    assert [t.data_ptr() for t in saved if t.numel() >= 24 * 24] == [tensors[0].data_ptr()]


@pytest.mark.parametrize("function", [multi_token_attention, references.multi_token_attention])
def test_by_default_no_row_reads_a_later_query(function):
    tensors = make(6)
    default = function(*tensors, padding=1)
    assert torch.equal(default, function(*tensors, padding=1, causal_conv=True))
    tensors[0][:, :, 4:] *= 3
    assert torch.equal(default[:, :, :4], function(*tensors, padding=1)[:, :, :4])


@pytest.mark.parametrize("value", [None, 0, "False"])
def test_causal_conv_must_be_a_bool(value):
    message = re.escape(f"causal_conv is {value!r}, but must be True or False")
    for function in (multi_token_attention, references.multi_token_attention):
        with pytest.raises(TypeError, match=message):
            function(*make(4), causal_conv=value)
    with pytest.raises(TypeError, match=message):
        MultiTokenAttention(2, 2, 3, causal_conv=value)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("scores", lambda s: s[..., :4], "scores has 5 queries and 4 keys"),
        ("scores", lambda s: s[0], "scores has shape [2, 5, 5]"),
        ("weight", lambda w: w.half(), "weight has dtype torch.float16, but must be torch.float32"),
        ("weight", lambda w: w[:, :1], "weight takes 1 channels a group, but scores has 2"),
        ("weight", lambda w: w.to("meta"), "weight is on meta"),
        ("bias", lambda b: b[:1], "bias has shape [1], but must be [2]"),
        ("groups", lambda _: 3, "groups is 3"),
        ("padding", lambda _: -1, "padding is -1, but must be at least 0"),
        ("padding", lambda _: (0, 1), "gives a 3x5 output"),
        ("padding", lambda _: "same", "padding is 'same', but must be an integer or a pair"),
        ("stride", lambda _: 0, "stride is 0, but must be at least 1"),
        ("stride", lambda _: (1, 2), "gives a 3x2 output"),
        ("dilation", lambda _: 3, "gives a 0x0 output"),
        ("dilation", lambda _: 1.5, "dilation is 1.5, but must be an integer or a pair"),
    ],
)
def test_bad_arguments_are_named(name, change, message):
    arguments = dict(zip(("scores", "weight", "bias"), make(5), strict=True))
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        multi_token_attention(**arguments | {name: change(arguments.get(name))})


def test_the_module_starts_and_loads_as_ligers_does():
    module = MultiTokenAttention(4, 6, (3, 5), padding=(1, 2), groups=2, device=DEVICE)
    assert 0.9 * 30**-0.5 < module.weight.abs().max() <= 30**-0.5
    assert not module.bias.any()
    scores, weight, bias = make(7, (4, 6), (3, 5), groups=2)
    module.load_state_dict({"weight": weight, "bias": bias})
    expected = multi_token_attention(scores, weight, bias, padding=(1, 2), groups=2, causal_conv=True)
    assert torch.equal(module(scores), expected)
    assert list(MultiTokenAttention(1, 1, 3, bias=False).state_dict()) == ["weight"]


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "length"), [(3, 1024), (2, 4096)])
def test_the_scores_gradient_reads_no_unset_register(batch, length):
    tensors = make(length, (4, 4), batch=batch, dtype=torch.bfloat16)
    incoming = torch.randn_like(tensors[0])
    for _ in range(3):
        torch.full_like(incoming, torch.nan).add_(1)  # leaves NaN in registers
        assert forward_and_backward(multi_token_attention, tensors, incoming)[1].isfinite().all()


@pytest.mark.gpu
def test_every_run_gives_the_same_bits():
    tensors = make(1024, (4, 4), batch=3, dtype=torch.bfloat16)
    first, *others = (forward_and_backward(multi_token_attention, tensors, tensors[0]) for _ in range(5))
    assert all(torch.equal(*pair) for other in others for pair in zip(first, other, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "channels", "length"), [(33, 16, 2048), (16384, 4, 4)])
def test_the_last_of_a_huge_batch_equals_itself_alone(batch, channels, length):
    scores, *parameters = make(length, (channels, channels), batch=batch, dtype=torch.bfloat16)
    whole = forward_and_backward(multi_token_attention, [scores, *parameters], scores)
    alone = forward_and_backward(multi_token_attention, [scores[-1:], *parameters], scores[-1:])
    assert torch.equal(whole[0][-1:], alone[0])
    assert torch.equal(whole[1][-1:], alone[1])
