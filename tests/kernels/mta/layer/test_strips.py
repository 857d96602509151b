"""How the convolutions' CTAs divide a band."""

from random import Random

import pytest
import torch

from kcli.kernels.mta.layer import strips
from kcli.kernels.mta.layer.bands import Band
from kcli.kernels.mta.layer.config import conv_config


@pytest.mark.parametrize("seed", range(20))
def test_the_grid_holds_the_tiles_that_reach_below_the_diagonal(seed):
    random = Random(seed)
    end, block_rows = random.randint(1, 3000), random.randint(25, 112)
    first = random.randrange(end)
    tiles = {
        ((end - 1 - row) // block_rows, col) for row in range(first, end) for col in range(0, row + 1, 256)
    }
    assert strips.count_tiles(Band(1, 1, first, first, end, end), block_rows) == len(tiles)


def test_the_papers_layer_fills_exactly_one_wave_of_an_h100(monkeypatch):
    monkeypatch.setattr(strips, "sm_count", lambda device: 132)
    monkeypatch.setattr(strips, "Launch", lambda kernel, grid, **_: grid)
    weight, band = torch.empty(16, 1, 6, 11, dtype=torch.bfloat16), Band(1, 16, 0, 0, 2048, 2048)
    config = conv_config(6, strips.window_of(weight), weight.dtype, fp32_source=True)
    block_rows = strips.choose_block_rows(band, weight, config, has_documents=False)
    assert strips.strip_launch(None, weight, band, config, block_rows) == (132 * config.ctas_per_sm,)
