"""The `mta` plugin."""

from kcli import references
from kcli.api import Doubling, Plugin, Provider
from kcli.kernels import multi_token_attention
from kcli.plugins.mta.scores import case, inputs, mutants, peers

plugin = Plugin(
    summary="multi-token attention on scores: causal softmax, convolution and mask",
    case=case.Case,
    inputs=inputs.inputs,
    gradients=("scores", "weight", "bias"),
    incoming=inputs.incoming,
    reference=references.multi_token_attention,
    providers={
        "kcli": Provider(multi_token_attention, triton=True),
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
    length_axis="seq_len",
    batch_axis="batch",
    quadratic=True,
    for_model=case.for_model,
    sweep={"seq_len": Doubling(32)},
    cpu_sweep={"seq_len": Doubling(32, 256)},
)
