import contextlib

import pytest
import torch

from tests.support import DEVICE

diffusers = pytest.importorskip("diffusers")

from diffusers.models.attention_dispatch import attention_backend  # noqa: E402

from kcli import references  # noqa: E402
from kcli.integrations.diffusers import mode, sparse_attention  # noqa: E402
from kcli.kernels import VideoStats, video_attention  # noqa: E402

SMALL = {"num_attention_heads": 1, "attention_head_dim": 16, "in_channels": 4, "out_channels": 4}
TEXT = 7


def wan():
    return diffusers.WanTransformer3DModel(**SMALL, text_dim=8, freq_dim=8, ffn_dim=8, num_layers=2).to(
        DEVICE
    )


def hunyuan():
    layers = {"num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1}
    sizes = {"text_embed_dim": 8, "pooled_projection_dim": 8, "rope_axes_dim": (4, 6, 6)}
    return diffusers.HunyuanVideoTransformer3DModel(**SMALL, **layers, **sizes).to(DEVICE)


def cogvideox(**options):
    sizes = {"time_embed_dim": 8, "text_embed_dim": 8, "max_text_seq_length": TEXT}
    return diffusers.CogVideoXTransformer3DModel(
        **SMALL, **sizes, num_layers=2, use_rotary_positional_embeddings=True, **options
    ).to(DEVICE)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


def generator(name):
    """A pipeline, and a function that makes it generate latents [4, 6, 10] with guidance."""
    empty = {"tokenizer": None, "text_encoder": None, "vae": None}
    flow = diffusers.FlowMatchEulerDiscreteScheduler(shift=3)
    prompts = normal(4, TEXT, 8)
    call = {"height": 48, "width": 80, "num_frames": 13, "num_inference_steps": 2, "guidance_scale": 3.0}
    call |= {"prompt_embeds": prompts[:2], "negative_prompt_embeds": prompts[2:], "output_type": "latent"}
    if name == "HunyuanVideo":
        empty |= {"tokenizer_2": None, "text_encoder_2": None}
        pipeline = diffusers.HunyuanVideoPipeline(**empty, transformer=hunyuan(), scheduler=flow)
        masks = (torch.arange(TEXT) < torch.tensor([[3], [TEXT], [1], [5]])).to(DEVICE)
        call |= {"prompt_attention_mask": masks[:2], "negative_prompt_attention_mask": masks[2:]}
        call |= {"pooled_prompt_embeds": normal(2, 8), "negative_pooled_prompt_embeds": -normal(2, 8)}
        call |= {"true_cfg_scale": 3.0}
    elif name.startswith("Wan"):
        second = {"transformer_2": wan(), "boundary_ratio": 0.9} if name == "Wan 2.2" else {}
        pipeline = diffusers.WanPipeline(**empty, transformer=wan(), scheduler=flow, **second)
    else:
        model = cogvideox(patch_size_t=2 if name == "CogVideoX 1.5" else None)
        pipeline = diffusers.CogVideoXPipeline(
            **empty, transformer=model, scheduler=diffusers.CogVideoXDDIMScheduler()
        )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline, lambda **more: pipeline(**call | more, generator=torch.Generator().manual_seed(0)).frames


@torch.no_grad()
def denoise(model, timestep=500, latents=None):
    latents = normal(1, 4, 2, 16, 16) if latents is None else latents
    return model(latents, torch.tensor([timestep], device=DEVICE), normal(1, TEXT, 8)).sample


@pytest.fixture
def seen(monkeypatch):
    """The keywords of each call of the kernel."""
    calls = []

    def spy(q, k, v, grid, **options):
        calls.append(options | {"grid": grid, "tokens": q.shape[1]})
        return video_attention(q, k, v, grid, **options)

    monkeypatch.setattr(mode, "video_attention", spy)
    return calls


@pytest.fixture
def densities(monkeypatch):
    """For tests of the schedule alone: the references attend, and report the list's last density."""
    reported = [0.2]

    def attend(q, k, v, grid, **options):
        out = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)))
        return out.transpose(1, 2), VideoStats(*torch.tensor([0, reported[-1], 0.01]).view(3, 1, 1))

    monkeypatch.setattr(mode, "video_attention", attend)
    monkeypatch.setattr(mode, "reblock", references.reblock)
    return reported


@pytest.mark.parametrize(
    ("name", "grid", "start", "text", "passes"),
    [
        ("Wan", (4, 3, 5), 0, 0, 2),
        ("Wan 2.2", (4, 3, 5), 0, 0, 2),
        ("HunyuanVideo", (4, 3, 5), 0, TEXT, 2),
        ("CogVideoX", (4, 3, 5), TEXT, TEXT, 1),
        ("CogVideoX 1.5", (2, 3, 5), TEXT, TEXT, 1),
    ],
)
def test_without_a_budget_a_pipeline_gives_its_own_video(seen, name, grid, start, text, passes):
    pipeline, generate = generator(name)
    own = generate()
    with sparse_attention(pipeline, max_error=0) as stats:
        torch.testing.assert_close(generate(), own, rtol=1e-4, atol=1e-4)
    assert [call.step for call in stats.calls] == [0] * 2 * passes + [1] * 2 * passes
    assert {(call["grid"], call["video_start"], call["tokens"]) for call in seen} == {
        (grid, start, grid[0] * 15 + text)
    }
    assert (stats.density, stats.error) == (1, 0)
    assert stats.calls[-1].layer.startswith("transformer_2." if name == "Wan 2.2" else "transformer.")
    if name == "HunyuanVideo":
        assert [call["key_lens"].tolist() for call in seen[1:3]] == [[63, 67], [61, 65]]
    assert torch.equal(generate(), own)
    assert len(seen) == 4 * passes


def test_with_a_budget_each_layer_keeps_it_and_reuses_its_layout():
    model, outputs = wan(), []
    model.blocks[1].attn1.to_out[0].register_forward_pre_hook(lambda _, args: outputs.append(args[0]))
    denoise(model)
    with sparse_attention(model, max_error=0.2, dense_layers=1) as stats:
        denoise(model), denoise(model)
    assert [(call.layer, call.reused_layout) for call in stats.calls] == [
        ("transformer.blocks.1.attn1", reused) for reused in (False, True)
    ]
    assert stats.density < 1
    for output in outputs[1:]:
        assert 0 < (output - outputs[0]).norm() / outputs[0].norm() <= 0.2


def test_a_layout_is_built_again_when_it_needs_more_density_or_is_old(densities):
    model = wan()
    with sparse_attention(model, dense_layers=1) as stats:
        for step, density in enumerate([0.2, 0.21, 0.3, 0.3, 0.1, 0.1, 0.1, 0.1, 0.1]):
            densities.append(density)
            denoise(model, 900 - step)
        denoise(model, 800, normal(1, 4, 3, 16, 16))  # another size
        denoise(model, 900, normal(1, 4, 3, 16, 16))  # another video
    assert [index for index, call in enumerate(stats.calls) if not call.reused_layout] == [0, 3, 8, 9, 10]


def test_the_first_steps_of_each_video_stay_dense(densities):
    pipeline, generate = generator("Wan 2.2")
    with sparse_attention(pipeline, dense_steps=2) as stats:
        generate(num_inference_steps=3), generate(num_inference_steps=4)
    assert [call.step for call in stats.calls] == [2] * 8 + [3] * 4


def test_the_model_is_restored_after_an_error():
    model = wan()
    with pytest.raises(KeyError), sparse_attention(model):
        raise KeyError
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.modules())
    with (
        sparse_attention(model),
        pytest.raises(RuntimeError, match="already within"),
        sparse_attention(model),
    ):
        pass


def test_a_cache_may_skip_a_layers_later_calls(densities):
    model = wan()
    with sparse_attention(model) as stats:
        denoise(model, 900)
        model.blocks[0].attn1.forward = lambda hidden_states, *_: hidden_states
        denoise(model, 800)
    assert [call.step for call in stats.calls] == [0, 0, 1]


@pytest.mark.parametrize("how", ["wrapped", pytest.param("in place", marks=pytest.mark.gpu), "blocks"])
def test_a_compiled_model_is_sparse_within_and_only_within(seen, how):
    model, latents = wan(), normal(1, 4, 1, 8, 8)
    own = denoise(model, latents=latents)
    if how == "wrapped":
        model = torch.compile(model, backend="eager")
    else:
        (model.compile if how == "in place" else model.compile_repeated_blocks)(backend="eager")
    for is_within, calls in (False, 0), (True, 2), (False, 2), (True, 4):
        with sparse_attention(model, max_error=0) if is_within else contextlib.nullcontext():
            torch.testing.assert_close(denoise(model, latents=latents), own, rtol=1e-4, atol=1e-4)
        assert len(seen) == calls
    torch.compiler.reset()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_another_attention_backend_is_refused():
    model = wan()
    with attention_backend("flex"), sparse_attention(model, dense_steps=9):  # noqa: SIM117
        with pytest.raises(RuntimeError, match=r"blocks\.0\.attn1 did not call .* 'native'"):
            denoise(model)


def test_a_mask_or_tokens_that_it_does_not_know_are_refused():
    model, tokens = wan(), normal(1, 128, 16)
    with sparse_attention(model, max_error=0), torch.no_grad():
        denoise(model)
        with pytest.raises(ValueError, match=r"mask of torch.bool \[1, 1, 1, 128\]"):
            model.blocks[0].attn1(tokens, attention_mask=tokens[:, None, None, :, 0] > 0)
        with pytest.raises(ValueError, match=r"64 queries and 64 keys for the grid \(2, 8, 8\)"):
            model.blocks[0].attn1(tokens[:, :64])


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (
            lambda: diffusers.LTXVideoTransformer3DModel(4, 4, 1, 1, 1, 8, 8, 1),
            {},
            "not know LTXVideoTransformer3D",
        ),
        (lambda: diffusers.DDPMPipeline(None, None), {}, "does not know DDPMPipeline"),
        (wan, {"max_error": 5}, "max_error is 5, but must be at least 0 and below 1"),
        (wan, {"dense_steps": 0.2}, "dense_steps"),
        (wan, {"dense_layers": -1}, "dense_layers is -1"),
    ],
)
def test_a_bad_argument_is_named(target, options, message):
    with pytest.raises((TypeError, ValueError), match=message), sparse_attention(target(), **options):
        pass
