"""The `mta` plugin."""

from kcli import kernels, references
from kcli.api import Plugin, Provider
from kcli.plugins.mta import case, inputs, mutants, peers

plugin = Plugin(
    summary="multi-token attention on scores: causal softmax, convolution and mask",
    case=case.Case,
    inputs=inputs.inputs,
    gradients=("scores", "weight", "bias"),
    incoming=inputs.incoming,
    reference=references.multi_token_attention,
    providers={
        "kcli": Provider(kernels.multi_token_attention, triton=True),
        "eager": peers.EAGER,
        "torch.compile": peers.COMPILED,
        "liger": peers.LIGER,
    },
    part=inputs.part,
    mutants=mutants.MUTANTS,
    bytes_moved=case.bytes_moved,
    backward_bytes_moved=case.backward_bytes_moved,
    flops=case.flops,
    backward_flops=lambda shape: 2 * case.flops(shape),
    verify_cases=case.VERIFY_CASES,
    full_cases=case.FULL_CASES,
    bench_cases=case.BENCH_CASES,
    cpu_bench_cases=case.CPU_BENCH_CASES,
)
