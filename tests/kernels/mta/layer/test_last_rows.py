"""A q of one new row and its context, whose convolutions are unrolled."""

from random import Random

import pytest
import torch

from kcli.kernels import mta_attention
from kcli.plugins.mta.layer.case import WEIGHTS
from tests.kernels.mta.layer.support import check, make, on_a_gpu
from tests.support import DEVICE, scrambled


@pytest.mark.parametrize("seed", [*range(3), *map(on_a_gpu, range(3, 7))])
def test_random_sizes_strides_and_bands(workspace, seed):
    random, large = Random(seed), DEVICE.type == "cuda"
    workspace(random.choice([0, 1 << 30]), random.choice([2, 384]))
    on = [name for name in WEIGHTS if random.random() < 0.8]
    conv_size = random.randint(2, 6 if large else 3), 2 * random.randint(0, 8) + 1
    queries = 1 + (conv_size[0] - 1) * sum(name.endswith("conv") for name in on)
    # Rows end on either side of an alignment's boundary.
    length = 64 * random.randint(1, 40 if large else 4) + random.randint(0, queries)
    tensors = make(
        length, 2 * random.randint(1, 9 if large else 1), kv_heads=2, batch=random.randint(1, 1 + large),
        queries=queries, on=on, conv_size=conv_size, dtype=random.choice(["fp16", "bf16"][: 1 + large]),
    )  # fmt: skip
    check({name: scrambled(x, random) for name, x in tensors.items()})


@pytest.mark.parametrize("name", "qk")
def test_a_nan_in_the_new_token_spoils_its_row_alone(name):
    tensors = make(20, queries=3)
    clean = mta_attention(**tensors)
    tensors[name][:, 0, -1, 0] = torch.nan
    out = mta_attention(**tensors)
    assert out[:, :, -1].isnan().all()
    torch.testing.assert_close(out[:, :, :-1], clean[:, :, :-1])
