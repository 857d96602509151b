"""Generate in vLLM, and save every step's log-probabilities with what the engine did.

Usage: in_vllm.py JOB RESULT. The job holds the engine's options and waves of prompts. Each prompt is made to
repeat its last token, so that all backends meet the same sequences.
"""

import sys

import torch
from vllm import LLM, SamplingParams
from vllm.model_executor.layers.attention import Attention, MLAAttention


def layers_of(model):
    return [module for module in model.modules() if isinstance(module, Attention | MLAAttention)]


def set_fp8_scales(model):
    for layer in layers_of(model):
        layer._k_scale.fill_(0.05)
        layer._v_scale.fill_(0.03)


job = torch.load(sys.argv[1])
engine = LLM(**job["options"])
if "kv_cache_dtype" in job["options"]:
    engine.apply_model(set_fp8_scales)
results = []
for prompts in job["waves"]:
    sampling = {"temperature": 0, "max_tokens": job["steps"], "logprobs": -1, "detokenize": False}
    results += engine.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        [SamplingParams(allowed_token_ids=prompt[-1:], **sampling) for prompt in prompts],
        use_tqdm=False,
    )
logprobs = [
    [[step[token].logprob for token in sorted(step)] for step in result.outputs[0].logprobs]
    for result in results
]
found = {
    "logprobs": torch.tensor(logprobs),
    "cached": sum(result.num_cached_tokens for result in results),
    "drafted": sum(
        metric.value for metric in engine.get_metrics() if metric.name == "vllm:spec_decode_num_draft_tokens"
    ),
    "layers": engine.apply_model(lambda model: [type(layer.impl).__name__ for layer in layers_of(model)])[0],
    "graphs": engine.llm_engine.vllm_config.compilation_config.cudagraph_mode.name,
}
torch.save(found, sys.argv[2])
