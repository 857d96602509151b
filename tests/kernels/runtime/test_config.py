"""An override reaches its kernel through the launch cache, and leaves the results right."""

import contextlib
import random
import sys
from dataclasses import replace

import pytest
import torch
from triton.runtime import KernelInterface

from kcli.core import registry
from kcli.core.configs import space_of
from kcli.core.providers import load_providers
from kcli.correctness import calls
from kcli.correctness.trial import Trial
from kcli.kernels.merge.config import PairConfig, StatesConfig
from kcli.kernels.mta.layer.config import BandConfig, LastRowsConfig, RowConfig
from kcli.kernels.paged.decode.config import DecodeConfig, decode_config
from kcli.kernels.runtime.config import allowed_values, override
from kcli.tune.candidates import check_space
from tests.kernels.paged.support import make
from tests.support import DEVICE


def configs_in(*packages):
    prefixes = tuple(f"kcli.kernels.{package}" for package in packages)
    found = [
        value
        for module_name, module in sorted(sys.modules.items())
        if module_name.startswith(prefixes)
        for name, value in vars(module).items()
        if name.endswith("Config") and isinstance(value, type) and value.__module__ == module_name
    ]
    return [config for config in found if config is not RowConfig]  # only a base


# For each plugin, its configs and a small case that uses them all.
KERNELS = {
    "decode": (
        configs_in("paged.decode", "paged.scatter"),
        dict(batch=3, heads=4, kv_heads=2, head_dim=32, kv_len=150, new_tokens=2, append=True),
    ),
    "prefill": (
        configs_in("paged.prefill"),
        dict(batch=1, kv_len=150, new_tokens=20, decodes=1, decode_len=600, heads=2, kv_heads=1, head_dim=32),
    ),
    "mla": (configs_in("paged.mla"), dict(batch=2, kv_len=150, heads=20, latent_dim=256, rotary_dim=32)),
    "shared-prefix": (
        configs_in("paged.prefix"),
        dict(batch=2, prefix_len=128, suffix_len=70, heads=2, kv_heads=1, head_dim=32),
    ),
    "merge": ([PairConfig], dict(tokens=5, heads=3, head_dim=8)),
    "merge-states": ([StatesConfig], dict(states=3, tokens=3, heads=2, head_dim=8)),
    "mta": (configs_in("mta.scores", "mta.partials"), dict(batch=1, seq_len=12, channels=2)),
    "mta-attention": (
        [config for config in configs_in("mta.layer") if config is not LastRowsConfig],
        dict(batch=1, seq_len=5, heads=2, head_dim=16, conv_size=(2, 3)),
    ),
    "mta-step": ([LastRowsConfig], dict(seq_len=300, heads=1, head_dim=16, conv_size=(2, 3))),
    "reblock": (configs_in("video.reblock"), dict(grid=(2, 5, 13), heads=1, head_dim=64)),
    "sparse": (configs_in("video.sparse"), dict(grid=(2, 5, 13), heads=1, head_dim=64)),
    "sparse budget": (configs_in("video.budget"), dict(grid=(2, 5, 13), heads=1, head_dim=64, max_error=0.4)),
}
# Sizes at which every field makes a difference to a launch. They are too slow to interpret.
LARGER = {
    "shared-prefix": dict(prefix_len=4096, suffix_len=4096),
    "mta": dict(seq_len=600),
    "mta-attention": dict(batch=1, seq_len=400, heads=16),
    "sparse budget": dict(grid=(4, 32, 32)),
}


def stage_of(name):
    """A plugin, and its stage if the name has a second word."""
    kernel, *stage = name.split()
    spec = registry.load(kernel).spec
    return spec, spec.stages[stage[0]] if stage else spec


def test_every_config_is_tested():
    assert {config for configs, _ in KERNELS.values() for config in configs} == set(configs_in(""))


def test_overrides_nest_and_end_with_their_block():
    inputs = make([9])

    def chosen():
        return decode_config(inputs["q"], inputs["v_cache"], 16, False)

    default = chosen()
    with override(DecodeConfig, block_n=16, num_stages=1), override(PairConfig, num_warps=1):
        with pytest.raises(KeyError), override(DecodeConfig, block_n=256):
            assert chosen() == default._replace(block_n=256, num_stages=1)
            raise KeyError
        assert chosen() == default._replace(block_n=16, num_stages=1)
    assert chosen() == default


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"block_k": 16}, "DecodeConfig has no field block_k, only block_m, block_n,"),
        ({"block_n": 48}, "DecodeConfig.block_n is 48, but must be one of 16, 32, 64, 128, 256"),
        ({"block_n": 16.0}, "block_n is 16.0"),
        ({"ctas": 0}, "ctas is 0, but must be one of 1, 2, 3, …, 8192"),
        ({"num_warps": None}, "num_warps is None"),
        ({"ctas": None}, "ctas is None"),
    ],
)
def test_a_bad_override_is_refused(fields, message):
    with pytest.raises(ValueError, match=message), override(DecodeConfig, **fields):
        pass


def test_only_a_register_limit_may_be_none():
    with override(DecodeConfig, maxnreg=None):
        inputs = make([9])
        assert decode_config(inputs["q"], inputs["v_cache"], 16, False).maxnreg is None
    with (
        pytest.raises(ValueError, match="workspace_bytes is None"),
        override(BandConfig, workspace_bytes=None),
    ):
        pass


@pytest.mark.no_gpu
@pytest.mark.parametrize("name", KERNELS)
def test_every_field_changes_a_launch_and_the_default_returns(monkeypatch, name):
    (configs, sizes), (plugin, spec) = KERNELS[name], stage_of(name)
    cases = [plugin.case(**sizes | LARGER.get(name, {}), dtype="fp16")]
    if name in ("prefill", "mla"):  # one for each of its kernels
        monkeypatch.setattr(f"kcli.kernels.paged.{name}.launch.is_hopper", lambda device: True)
        cases = [replace(cases[0], page_size=page_size) for page_size in (32, 5)]
    if name == "sparse":
        monkeypatch.setattr("kcli.kernels.video.sparse.launch.is_hopper", lambda device: True)
        cases.append(replace(cases[0], strides="sliced"))
    drawn = [calls.draw_inputs(spec, case, DEVICE, 0) for case in cases]

    def is_plain(value):
        return not any(map(torch.is_tensor, value)) if isinstance(value, tuple) else isinstance(value, int)

    def launches():
        seen = []

        def record(kernel, grid):
            return lambda *_, **keywords: seen.append(
                (grid, {k: v for k, v in keywords.items() if is_plain(v)})
            )

        monkeypatch.setattr(KernelInterface, "__getitem__", record)
        for inputs in drawn:
            leaves = calls.make_leaves(spec, inputs)
            if name == "prefill":
                spec.providers["kcli"].run(**spec.providers["kcli"].prepare(**inputs), batch_invariant=True)
            result = load_providers(spec)[0].bind(inputs | leaves)()
            if leaves:
                torch.autograd.grad(result, list(leaves.values()), result.detach())
        return seen

    def changes_a_launch(config, field, value):
        with override(config, **{field: value}):
            return launches() != default

    default = launches()
    unused = [
        f"{config.__name__}.{field}"
        for config in configs
        for field, values in allowed_values(config).items()
        if not any(changes_a_launch(config, field, value) for value in (values[-1], values[0]))
    ]
    assert unused == []
    assert launches() == default


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.gpu) for seed in (1, 2))])
@pytest.mark.parametrize("name", KERNELS)
def test_random_configs_give_right_results(name, seed):
    (configs, sizes), (plugin, spec), rng = KERNELS[name], stage_of(name), random.Random(f"{name} {seed}")
    if DEVICE.type == "cuda":
        sizes = sizes | LARGER.get(name, {})
    trial = Trial(spec, plugin.case(**sizes, dtype="fp16"), DEVICE, seed, backward=bool(spec.gradients))
    with contextlib.ExitStack() as stack:
        for config in configs:
            # The smaller values, which fit any GPU's shared memory and registers.
            fields = {
                field: rng.choice(values[:3])
                for field, values in allowed_values(config).items()
                if field != "maxnreg"
            }
            stack.enter_context(override(config, **fields))
        verdict = trial.check(load_providers(spec)[0])
    assert verdict.margin or verdict.figures


@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_has_a_space_of_configs_that_it_takes(name):
    (configs, _), space = KERNELS[name], space_of(stage_of(name)[0], DEVICE)
    check_space(space)
    assert set(space) >= set(configs) - {BandConfig}
