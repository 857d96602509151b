"""Real models in transformers, against its eager attention."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    CompileConfig,
    DynamicCache,
    StaticCache,
    masking_utils,
)

from kcli.integrations.transformers import attention as adapter
from kcli.integrations.transformers import register
from kcli.kernels.paged.decode.kernel import decode_kernel
from tests.kcli.integrations.models import FAMILIES, VOCABULARY, tiny_model
from tests.support import DEVICE

register()


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def tokens(*shape):
    return torch.randint(1, VOCABULARY, shape, device=DEVICE)


def padded(prompts, side="left"):
    ids = pad_sequence(prompts, batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def under(implementation, model):
    model.set_attn_implementation(implementation)
    return model


def generate(model, steps=3, **arguments):
    """The logits of each step, [B, steps, vocabulary]."""
    torch.manual_seed(1)
    result = model.generate(
        **arguments, max_new_tokens=steps, output_logits=True, return_dict_in_generate=True
    )
    return torch.stack(result.logits, 1)


def without(option, kernel):
    return lambda *tensors, **options: kernel(*tensors, **options | {option: None})


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-4)


def assert_as_eager(model, run):
    assert_close(run(under("kcli", model)), run(under("eager", model)))


def assert_generates_as_eager(model, side="left", **options):
    inputs = padded([tokens(3), tokens(7)], side)
    assert_as_eager(model, lambda model: generate(model, **inputs, **options))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_eager_attentions_logits(family):
    assert_generates_as_eager(tiny_model(family))


@pytest.mark.parametrize(("family", "sizes"), [("deepseek_v3", (192, 128)), ("gemma4_text", (512, 512))])
def test_those_models_have_the_real_head_sizes(monkeypatch, family, sizes):
    seen = []

    def recording(q, k, v, *tensors, **options):
        seen.append((k.shape[3], v.shape[3]))
        return q.new_zeros((*q.shape[:-1], v.shape[3]))

    monkeypatch.setattr(adapter, "paged_decode", recording)
    under("kcli", tiny_model(family))(tokens(1, 1))
    assert sizes in seen


@pytest.mark.parametrize(
    ("family", "option"),
    [
        ("gemma2", "window_left"),
        ("gemma2", "softcap"),
        ("gemma3_text", "window_left"),
        ("gemma3_text", "scale"),
        ("gpt_oss", "window_left"),
        ("gpt_oss", "sinks"),
        ("llama", "key_mask"),
    ],
)
def test_that_comparison_fails_without_an_option(monkeypatch, family, option):
    for name in ("paged_attention", "paged_decode"):
        monkeypatch.setattr(adapter, name, without(option, getattr(adapter, name)))
    with pytest.raises(AssertionError, match="not close"):
        assert_generates_as_eager(tiny_model(family))


def test_prompts_padded_on_the_left_equal_themselves_alone():
    model, prompts = under("kcli", tiny_model("gemma2")), [tokens(3), tokens(7)]
    alone = torch.cat([generate(model, **padded([prompt])) for prompt in prompts])
    assert_close(generate(model, **padded(prompts)), alone)


def test_a_static_cache_of_32_slots_with_5_filled_equals_a_dynamic_one():
    model, ids = under("kcli", tiny_model("llama")), tokens(2, 5)

    def run(cache):
        return torch.cat([model(part, past_key_values=cache).logits for part in (ids[:, :4], ids[:, 4:])], 1)

    assert_close(
        run(StaticCache(config=model.config, max_cache_len=32)), run(DynamicCache(config=model.config))
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"side": "right"}),
        ("llama", {"do_sample": True}),
        ("llama", {"num_beams": 2}),
        ("llama", {"use_cache": False}),
        ("llama", {"cache_implementation": "static", "disable_compile": True}),
        ("mistral", {"cache_implementation": "static", "disable_compile": True}),
        ("gemma2", {"cache_implementation": "static", "disable_compile": True, "prefill_chunk_size": 3}),
    ],
    ids=str,
)
def test_ways_to_generate(family, options):
    assert_generates_as_eager(tiny_model(family), **options)


def test_a_second_turn_with_its_own_padding():
    first, second = padded([tokens(2), tokens(6)]), padded([tokens(4), tokens(1)])
    mask = torch.cat([first["attention_mask"], second["attention_mask"]], 1)

    def run(model):
        cache = DynamicCache(config=model.config)
        model(**first, past_key_values=cache)
        return model(second["input_ids"], attention_mask=mask, past_key_values=cache).logits[mask[:, 6:] == 1]

    assert_as_eager(tiny_model("gemma2"), run)


def test_packed_sequences_do_not_see_each_other():
    model, ids = tiny_model("gemma2"), tokens(2, 9)
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5], [0, 0, 1, 2, 3, 4, 5, 6, 0]], device=DEVICE)
    packed = under("kcli", model)(ids, position_ids=positions, use_cache=False).logits
    assert_close(packed, under("eager", model)(ids, position_ids=positions, use_cache=False).logits)
    assert_close(packed[:1, 3:], model(ids[:1, 3:]).logits)


@pytest.mark.parametrize(
    "compiled", [False, pytest.param(True, marks=pytest.mark.no_gpu)]
)  # a GPU would assert
def test_packed_sequences_with_a_cache_are_refused(compiled):
    model, ids = tiny_model("llama"), tokens(1, 4)
    expected = model(ids).logits
    torch.compiler.reset()
    run = torch.compile(under("kcli", model), fullgraph=True, backend="aot_eager", disable=not compiled)
    assert_close(run(ids, position_ids=torch.arange(4, device=DEVICE)[None]).logits, expected)
    with pytest.raises(RuntimeError, match="packed position_ids with a cache"):
        run(ids, position_ids=torch.tensor([[0, 1, 0, 1]], device=DEVICE))


def test_an_encoder_and_cross_attention():
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    model = tiny_model("bart", AutoModelForSeq2SeqLM, init_std=0.08, **sizes)
    inputs = padded([tokens(3), tokens(7)], "right") | {"decoder_input_ids": tokens(2, 4)}
    assert_as_eager(model, lambda model: model(**inputs).logits)


def test_a_layer_without_a_mask():
    sizes = {"image_size": 8, "patch_size": 4, "intermediate_size": 64}
    pixels = torch.randn(2, 3, 8, 8, device=DEVICE)
    assert_as_eager(
        tiny_model("siglip_vision_model", AutoModel, vision_use_head=False, **sizes),
        lambda model: model(pixels).last_hidden_state,
    )


def test_the_kernels_read_the_cache_where_it_lies(monkeypatch):
    model, read, decode = under("kcli", tiny_model("llama")), [], adapter.paged_decode
    monkeypatch.setattr(
        adapter,
        "paged_decode",
        lambda q, k, v, *args, **options: read.append((k, v)) or decode(q, k, v, *args, **options),
    )
    cache = DynamicCache(config=model.config)
    generate(model, 2, **padded([tokens(3), tokens(7)]), past_key_values=cache)
    assert [(k.data_ptr(), v.data_ptr()) for k, v in read] == [
        (layer.keys.data_ptr(), layer.values.data_ptr()) for layer in cache.layers
    ]


def test_autocast():
    model, ids = tiny_model("llama"), tokens(1, 5)
    with torch.autocast(DEVICE.type, torch.float16):
        found = under("kcli", model)(ids).logits
    torch.testing.assert_close(found.float(), under("eager", model)(ids).logits, rtol=0, atol=0.03)


def test_generate_compiles_one_graph_for_all_steps_over_a_static_cache():
    graphs = []
    config = CompileConfig(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph, mode=None)
    config._compile_all_devices = True
    model, inputs = tiny_model("llama"), padded([tokens(3), tokens(7)])
    expected = generate(model, 4, **inputs)
    torch.compiler.reset()
    found = generate(under("kcli", model), 4, **inputs, cache_implementation="static", compile_config=config)
    assert_close(found, expected)
    assert [graph.code.count("torch.ops.kcli.paged_decode") for graph in graphs] == [2]


@pytest.mark.parametrize("inputs", ["padded", "packed"])
def test_a_compiled_model_makes_its_own_mask(inputs):
    model, arguments = tiny_model("gemma2"), padded([tokens(3), tokens(7)])
    is_real = arguments["attention_mask"] == 1
    if inputs == "packed":
        arguments = {
            "input_ids": tokens(2, 7),
            "position_ids": torch.tensor([[0, 1, 0, 1, 2, 3, 4]], device=DEVICE),
        }
    expected = model(**arguments, use_cache=False).logits
    torch.compiler.reset()
    compiled = torch.compile(under("kcli", model), fullgraph=torch.__version__ >= "2.14", backend="aot_eager")
    assert_close(compiled(**arguments, use_cache=False).logits[is_real], expected[is_real])


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_generate_compiles_its_steps_into_cuda_graphs(family):
    model, inputs = tiny_model(family), padded([tokens(3), tokens(7)])
    expected = generate(model, 6, **inputs)
    torch.compiler.reset()
    assert_close(generate(under("kcli", model), 6, **inputs, cache_implementation="static"), expected)
    assert hasattr(model, "_compiled_call")


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_bf16_is_as_near_to_fp32_as_eager_attention_is(family):
    model = tiny_model(family, **({} if family == "llama" else {"sliding_window": 150})).bfloat16()
    inputs = padded([tokens(length) for length in (700, 1, 333, 130)])
    is_real = inputs["attention_mask"] == 1
    found, yardstick = (under(name, model)(**inputs).logits[is_real] for name in ("kcli", "eager"))
    truth = model.float()(**inputs).logits[is_real]
    assert (found - truth).norm() <= 1.05 * (yardstick - truth).norm()


@pytest.mark.gpu
def test_a_mask_follows_its_layer_to_another_device():
    model, inputs = under("kcli", tiny_model("llama")), padded([tokens(3), tokens(7)])
    on_cpu = masking_utils.create_causal_mask(
        model.config, torch.zeros(2, 7, 8), inputs["attention_mask"], None
    )
    assert not on_cpu.seq_lens.is_cuda
    assert torch.equal(model(inputs["input_ids"], attention_mask=on_cpu).logits, model(**inputs).logits)


@pytest.mark.gpu
def test_a_growing_cache_compiles_nothing():
    model, inputs, counts = (
        under("kcli", tiny_model("gemma2", sliding_window=20)),
        padded([tokens(3), tokens(7)]),
        [],
    )
    for steps in (2, 40):
        generate(model, steps, **inputs)
        counts.append(len(decode_kernel.device_caches[DEVICE.index][0]))
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("family", "changes", "arguments", "message"),
    [
        ("llama", {}, {"attention_mask": torch.zeros(1, 1, 3, 3, device=DEVICE)}, "a 4-D attention mask"),
        ("llama", {}, {"output_attentions": True}, "output_attentions"),
        (
            "llama4_text",
            {
                "intermediate_size": 8,
                "intermediate_size_mlp": 8,
                "num_key_value_heads": 2,
                "attention_chunk_size": 2,
            },
            {},
            "chunked attention",
        ),
        ("bloom", {}, {}, "a model that works on the attention mask itself"),
        ("mpt", {}, {}, "a model that works on the attention mask itself"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(family, changes, arguments, message):
    config = tiny_model(family, **changes).config
    model = AutoModelForCausalLM.from_config(config, attn_implementation="kcli").to(DEVICE).eval()
    with pytest.raises((NotImplementedError, AttributeError), match=f"kcli does not support {message}"):
        model(tokens(1, 3), **arguments)


def test_a_position_bias_is_refused():
    model = AutoModel.from_config(tiny_model("t5", AutoModel, d_ff=8).config, attn_implementation="kcli")
    with pytest.raises(NotImplementedError, match="a position bias"):
        model.to(DEVICE).eval()(tokens(1, 3), decoder_input_ids=tokens(1, 2))


def test_dropout_and_a_backward_pass_are_refused():
    model, ids = under("kcli", tiny_model("llama", attention_dropout=0.1)), tokens(1, 3)
    with pytest.raises(NotImplementedError, match="attention dropout"):
        model.train()(ids)
    with (
        torch.enable_grad(),
        pytest.raises(NotImplementedError, match="paged_attention has no backward pass"),
    ):
        model.eval()(ids, labels=ids).loss.backward()


def test_an_images_block_is_refused_and_plain_text_is_not():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model(
        "gemma3", text_config=tiny_model("gemma3_text").config.to_dict(), vision_config=vision
    )
    model, ids = AutoModelForCausalLM.from_config(config).to(DEVICE).eval(), tokens(1, 5)
    assert_as_eager(model, lambda model: model(ids, token_type_ids=ids * 0).logits)
    with pytest.raises(NotImplementedError, match="such as an image's"):
        under("kcli", model)(ids, token_type_ids=torch.tensor([[0, 1, 1, 0, 0]], device=DEVICE))


@pytest.mark.parametrize("overlay", ["and_mask_function", "or_mask_function"])
def test_a_models_own_mask_function_is_refused(overlay):
    def even_keys(batch, head, query, key):
        return key % 2 == 0

    config = under("kcli", tiny_model("llama")).config
    with pytest.raises(NotImplementedError, match=r"the mask function .*even_keys"):
        masking_utils.create_causal_mask(config, torch.zeros(1, 3, 8), None, None, **{overlay: even_keys})
