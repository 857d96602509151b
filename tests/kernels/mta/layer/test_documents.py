"""Packed documents and padding."""

from random import Random

import pytest
import torch

from kcli.kernels import MTAAttention, mta_attention
from kcli.kernels.mta.layer.config import PVConfig, QKConfig
from kcli.kernels.mta.layer.documents import documents_table
from kcli.kernels.runtime.config import override
from kcli.plugins.mta.layer.case import WEIGHTS
from tests.kernels.mta.layer.support import check, forward_and_backward, ids_of, make, on_a_gpu
from tests.support import DEVICE, scrambled

LARGE = DEVICE.type == "cuda"


def with_documents(tensors, doc_ids):
    """Padding holds NaN."""
    padded = {
        name: tensors[name].masked_fill(doc_ids[:, None, -tensors[name].shape[2] :, None] < 0, torch.nan)
        for name in "qkv"
    }
    return tensors | padded | {"doc_ids": doc_ids}


def random_ids(random, batch, length):
    def row():
        ids = []
        while len(ids) < length:
            ids += [random.choice([-1, -7, 0, 1, 1 << 40])] * random.randint(
                1, random.choice([3, length // 2])
            )
        return [*ids[: length - 1], 1]

    return torch.tensor([row() for _ in range(batch)], device=DEVICE)


@pytest.mark.parametrize("seed", range(3))
def test_the_table_holds_each_positions_first_key_and_its_documents_end(seed):
    random, length = Random(seed), 5000 if LARGE else 150
    doc_ids = random_ids(random, 2, length)
    for ids, table in zip(
        doc_ids.tolist(), documents_table(scrambled(doc_ids, random)).tolist(), strict=True
    ):
        starts = [i for i in range(length) if i == 0 or ids[i] != ids[i - 1] or (ids[i] < 0 and i % 64 == 0)]
        runs = zip(starts, [*starts[1:], length], strict=True)
        assert table == [
            [i + 1 if ids[i] < 0 else start, end] for start, end in runs for i in range(start, end)
        ]


@pytest.mark.parametrize("seed", [*range(2), *map(on_a_gpu, range(2, 14))])
def test_each_document_is_as_if_alone(workspace, seed):
    random = Random(seed)
    length, batch = (random.randint(100, 1200), random.randint(1, 3)) if LARGE else (7, 1)
    workspace(random.choice([0, 1 << 26]), random.randint(30, 300) if LARGE else 4)
    tensors = make(
        length, 4 if LARGE else 2, kv_heads=2 if LARGE else 1, batch=batch,
        queries=random.choice([length, length, random.randint(11 if LARGE else 3, length)]),
        on=WEIGHTS if seed % 3 < 2 else random.sample(WEIGHTS, 2), conv_size=(6, 11) if LARGE else (2, 3),
        dtype=random.choice(["fp32", "bf16" if LARGE else "fp16"]), pattern=random.choice(["flat", "peaked"]),
    )  # fmt: skip
    check(with_documents(tensors, random_ids(random, batch, length)))


@pytest.mark.parametrize(
    "runs", [((0, 258), (1, 3)), ((0, 60), (-1, 70), (0, 2)), ((0, 62), (1, 4))], ids=str
)
def test_boundaries_beyond_the_first_tile(workspace, runs):
    doc_ids = ids_of(runs)
    check(with_documents(make(doc_ids.shape[1], 1, queries=5, dtype="fp32"), doc_ids))


def test_tiles_that_are_wider_than_the_rows_alignment(workspace):
    doc_ids = ids_of([(0, 200), (-1, 70), (1, 60), (2, 300)] if LARGE else [(0, 66), (1, 2)])
    tensors = make(doc_ids.shape[1], 1, on=(), queries=None if LARGE else 6)
    with override(QKConfig, block_cols=128), override(PVConfig, block_cols=128):
        check(with_documents(tensors, doc_ids))


@pytest.mark.parametrize("name", ["q", "k", "v", "incoming"])
@pytest.mark.parametrize("between", [-1, 1], ids=["padding", "document"])
def test_a_nan_stays_in_its_document_and_in_padding_it_changes_nothing(workspace, name, between):
    size = 100 if LARGE else 2
    tensors = make(3 * size, 1) | {"doc_ids": ids_of([(0, size), (between, size), (0, size)])}
    incoming = torch.randn_like(tensors["q"])
    wanted = list(forward_and_backward(mta_attention, tensors, incoming))
    (tensors | {"incoming": incoming})[name][:, :, size : 2 * size] = torch.nan
    results = list(forward_and_backward(mta_attention, tensors, incoming))
    if between < 0:
        assert all(not result[:, :, size : 2 * size].any() for result in results[:4])
    else:
        others = tensors["doc_ids"][0] == 0
        results, wanted = ([x[:, :, others] for x in group[:4]] for group in (results, wanted))
    assert all(map(torch.equal, results, wanted))


def test_the_modules_gated_norm_ignores_padding_too():
    module, doc_ids = MTAAttention(1, 16, conv_size=(2, 3), device=DEVICE), ids_of([(-1, 1), (3, 2)])
    tensors = make(3, 1, on=(), dtype="fp32")
    incoming = torch.randn_like(tensors["q"])
    incoming[:, :, 0] = torch.nan
    out, alone = module(**with_documents(tensors, doc_ids)), module(*(x[:, :, 1:] for x in tensors.values()))
    assert not out[:, :, 0].any()
    torch.testing.assert_close(
        [out[:, :, 1:], *torch.autograd.grad(out, list(module.parameters()), incoming)],
        [alone, *torch.autograd.grad(alone, list(module.parameters()), incoming[:, :, 1:])],
    )


def test_nothing_but_padding_gives_zeros(workspace):
    tensors = with_documents(make(2, 1), ids_of([(-1, 2)]))
    assert not any(result.any() for result in forward_and_backward(mta_attention, tensors, tensors["q"]))


@pytest.mark.gpu
def test_a_captured_graph_replays_on_new_documents():
    tensors = make(333) | {"doc_ids": ids_of([(0, 333)])}

    def step():
        return forward_and_backward(mta_attention, tensors, tensors["q"])

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    tensors["doc_ids"].copy_(ids_of([(0, 100), (1, 200), (-1, 33)]))
    graph.replay()
    assert all(map(torch.equal, captured, step()))
