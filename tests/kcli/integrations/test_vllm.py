"""Real models in vLLM, against its own backends. They need vLLM, and most a GPU too."""

import importlib.util
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.kcli.integrations.models import FAMILIES, VOCABULARY, tiny_model
from tests.support import DEVICE, run_python

needs_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

STEPS = 12
ENGINE = {
    "skip_tokenizer_init": True, "disable_log_stats": False, "max_logprobs": -1, "max_model_len": 1024,
    "max_num_seqs": 8, "max_num_batched_tokens": 192,  # so that prompts go in chunks, beside decoded tokens
    "gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 1 << 26,
}  # fmt: skip
OFFLINE = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
SCENARIOS = {
    "compiled": ("llama", {"compilation_config": {"cudagraph_capture_sizes": [4, 16, 64]}}),
    "qwen": ("qwen3", {"block_size": 48}),
    "window-and-cap": ("gemma2", {}),
    "gemma3": ("gemma3_text", {}),
    "sinks": ("gpt_oss", {}),
    "alibi": ("bloom", {}),
    "fp8": ("llama", {"kv_cache_dtype": "fp8"}),
    "speculative": ("llama", {"speculative_config": NGRAM}),
    "wide": ("llama", {}),
    "latent": ("deepseek_v3", {"compilation_config": {"cudagraph_capture_sizes": [4, 16, 64]}}),
    "latent-fp8": ("deepseek_v3", {"kv_cache_dtype": "fp8"}),
    "latent-speculative": ("deepseek_v3", {"speculative_config": NGRAM}),
}
PEERS = {  # where FLASH_ATTN cannot serve
    "alibi": "TRITON_ATTN",
    "wide": "TRITON_ATTN",
    "latent": "FLASH_ATTN_MLA",
    "latent-fp8": "TRITON_MLA",
    "latent-speculative": "FLASH_ATTN_MLA",
}


def graphs(mode):
    return {
        "compilation_config": {"mode": 0, "cudagraph_mode": mode, "cudagraph_capture_sizes": [4, 16, 64, 192]}
    }


def waves():
    """The second's prompts begin as the first's do."""
    rng = random.Random(0)

    def tokens(count):
        # All end alike, since vLLM 0.26 mixes up `allowed_token_ids` when it reorders a batch.
        return [*rng.choices(range(1, VOCABULARY), k=count - 1), 7]

    first = [tokens(length) for length in (3, 7, 700, 1, 16, 130, 333, 49, 191, 64, 17, 500)]
    return [first, [prompt[:200] + tokens(rng.randint(1, 70)) for prompt in first]]


def in_vllm(folder, backend, options, prompts=None, **variables):
    job, result = folder / f"{backend}.job", folder / f"{backend}.result"
    options = ENGINE | options | {"model": str(folder / "model"), "attention_backend": backend}
    torch.save({"options": options, "waves": prompts or waves(), "steps": STEPS}, job)
    done = run_python(Path(__file__).with_name("in_vllm.py"), job, result, **OFFLINE, **variables)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return torch.load(result)


@torch.no_grad()
def in_eager_attention(folder, dtype):
    model = AutoModelForCausalLM.from_pretrained(
        folder / "model", dtype=dtype, attn_implementation="eager"
    ).to(DEVICE)
    sequences = [prompt + prompt[-1:] * (STEPS - 1) for wave in waves() for prompt in wave]
    logits = [model(torch.tensor([ids], device=DEVICE)).logits[0, -STEPS:] for ids in sequences]
    return torch.stack(logits).float().log_softmax(-1).cpu()


@needs_vllm
@pytest.mark.gpu
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_log_probabilities_are_nearer_to_the_peers_than_those_are_to_eager_attentions(tmp_path, scenario):
    family, options = SCENARIOS[scenario]
    changes = {"sliding_window": 40} if "sliding_window" in FAMILIES.get(family, {}) else {}
    changes |= {"head_dim": 512} if scenario == "wide" else {}
    tiny_model(family, **changes).bfloat16().save_pretrained(tmp_path / "model")
    peer, is_latent = PEERS.get(scenario, "FLASH_ATTN"), "latent" in scenario
    mode = "FULL_DECODE_ONLY" if is_latent else "FULL"
    with ThreadPoolExecutor() as pool:
        # In vLLM 0.26, FLASH_ATTN is wrong for some of these models in full graphs of mixed batches.
        jobs = [
            (tmp_path, "CUSTOM", graphs(mode) | options),
            (tmp_path, peer, graphs("FULL_DECODE_ONLY") | options),
        ]
        # The newer runner puts prompts with and without cached keys in any order.
        runner = {"VLLM_USE_V2_MODEL_RUNNER": "1"} if scenario == "latent" else {}
        ours, theirs = pool.map(lambda job: in_vllm(*job, **runner), jobs)
    assert ours["layers"] == ["KcliMlaImpl" if is_latent else "KcliImpl"] * 2 != theirs["layers"]
    assert ours["graphs"] == ("FULL_AND_PIECEWISE" if "compilation_config" in options else mode)
    assert ours["cached"] > 0
    assert (ours["drafted"] > 0) == ("speculative" in scenario)

    eager, truth = (in_eager_attention(tmp_path, dtype) for dtype in (torch.bfloat16, torch.float32))
    ours, theirs = ours["logprobs"], theirs["logprobs"]

    def distance(a, b):
        return ((a - b).norm() / (truth - truth.mean()).norm()).item()

    assert distance(ours, theirs) <= distance(theirs, eager) < (0.25 if "fp8" in scenario else 0.05)
    assert distance(ours, truth) <= 1.1 * distance(theirs, truth)


@needs_vllm
@pytest.mark.gpu
def test_in_batch_invariant_mode_a_prompt_alone_gives_the_same_bits(tmp_path):
    tiny_model("llama").bfloat16().save_pretrained(tmp_path / "model")
    together, options = waves()[0], graphs("FULL") | {"enable_prefix_caching": False}
    prompts = [together, *([prompt] for prompt in together)]
    found = in_vllm(tmp_path, "CUSTOM", options, prompts, VLLM_BATCH_INVARIANT="1")
    assert found["layers"] == ["KcliImpl"] * 2
    assert torch.equal(*found["logprobs"].chunk(2))


def in_a_new_vllm(code):
    imports = (
        "from vllm.v1.attention.backends.registry import AttentionBackendEnum as Slots, register_backend"
    )
    done = run_python("-c", f"import sys; from vllm.plugins import load_general_plugins; {imports}\n{code}")
    assert done.returncode == 0, done.stderr


@needs_vllm
def test_vllm_finds_the_backend_and_imports_it_only_when_asked():
    in_a_new_vllm("""
load_general_plugins()
assert "kcli.kernels" not in sys.modules
for name in ["CUSTOM", "KCLI"] if hasattr(Slots, "register") else ["CUSTOM"]:
    assert Slots[name].get_class().get_name() == name
""")


@needs_vllm
def test_another_plugin_keeps_its_slot():
    in_a_new_vllm("""
register_backend(Slots.CUSTOM, "other.Backend")
load_general_plugins()
assert Slots.CUSTOM.get_path() == "other.Backend"
""")


@needs_vllm
def test_what_the_backend_cannot_do_is_refused_by_name():
    in_a_new_vllm("""
import pytest, torch
from vllm.platforms.interface import DeviceCapability
load_general_plugins()
backend = Slots.CUSTOM.get_class()
flags = "use_mla", "has_sink", "use_sparse", "use_mm_prefix", "use_per_head_quant_scales"
usual = dict(head_size=128, dtype=torch.bfloat16, kv_cache_dtype="fp8", block_size=16, attn_type="decoder")
usual |= dict.fromkeys(flags, False) | {"device_capability": DeviceCapability(8, 0)}
assert backend.validate_configuration(**usual) == []
for name, value, word in [
    ("head_size", 576, "head_size"), ("use_sparse", True, "sparse"), ("use_mm_prefix", True, "multimodal"),
    ("attn_type", "encoder_only", "encoder_only"), ("kv_cache_dtype", "nvfp4", "kv_cache_dtype"),
    ("device_capability", DeviceCapability(7, 5), "capability"),
]:
    (reason,) = backend.validate_configuration(**usual | {name: value})
    assert word in reason
with pytest.raises(NotImplementedError, match="dual_chunk_attention_config"):
    backend.get_impl_cls()(4, 128, 1.0, dual_chunk_attention_config={})
""")


@needs_vllm
def test_a_latent_model_gets_the_latent_backend_under_the_same_name():
    in_a_new_vllm("""
import types, vllm.config
load_general_plugins()
model = types.SimpleNamespace(use_mla=True)
vllm.config.get_current_vllm_config_or_none = lambda: types.SimpleNamespace(model_config=model)
for name in ["CUSTOM", "KCLI"] if hasattr(Slots, "register") else ["CUSTOM"]:
    backend = Slots[name].get_class()
    assert (backend.get_name(), backend.is_mla(), backend.supports_batch_invariance()) == (name, True, False)
""")


def test_the_plugin_never_stops_vllms_start(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.registry", None)
    entry_points(group="vllm.general_plugins")["kcli"].load()()
    assert "kcli's attention backend does not fit this vLLM" in caplog.text
