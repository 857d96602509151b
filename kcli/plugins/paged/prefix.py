"""The `shared-prefix` plugin: decoding, where the batch's tables begin with the same pages."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any

import torch

from kcli import references
from kcli.api import (
    DType,
    Inputs,
    Plugin,
    Provider,
    Space,
    in_each_dtype,
    itemsize,
    require_at_least,
    with_changed_input,
)
from kcli.kernels import paged_decode, shared_prefix_decode
from kcli.kernels.paged.prefix.config import PrefixConfig, SuffixConfig
from kcli.kernels.paged.prefix.function import MAX_PREFIX_HEAD_DIM
from kcli.plugins.common import decoding_fields
from kcli.plugins.paged.decode import case as decode
from kcli.plugins.paged.decode import fa3_paths, flashinfer_paths, inputs, mutants


@dataclass(frozen=True)
class Case:
    batch: Annotated[int, "Sequences."] = 64
    prefix_len: Annotated[int, "Keys that all share; a whole number of pages."] = 8192
    suffix_len: Annotated[int, "The most keys that a sequence has of its own."] = 256
    heads: Annotated[int, "Query heads."] = 32
    kv_heads: Annotated[int, "KV heads."] = 8
    head_dim: Annotated[int, "Size of a head."] = 128
    page_size: Annotated[int, "Tokens in a page."] = 16
    dtype: Annotated[DType, "Of q and the caches."] = "fp16"
    lengths: decode.Lengths = "equal"
    pattern: decode.Pattern = "flat"
    layout: decode.Layout = "plain"
    scale: decode.Scale = None
    return_lse: Annotated[bool, "Also return the log-sum-exp."] = False

    def __post_init__(self) -> None:
        decode.take_exact_lengths(self, "suffix_len")
        require_at_least(0, self, "prefix_len")
        require_at_least(1, self, "suffix_len")
        if self.head_dim > MAX_PREFIX_HEAD_DIM:
            raise ValueError(f"--head-dim is {self.head_dim}, but must be at most {MAX_PREFIX_HEAD_DIM}")
        if self.prefix_len % self.suffixes.page_size:  # which checks the fields that they share
            raise ValueError(
                f"--prefix-len is {self.prefix_len}, but must be a multiple of --page-size {self.page_size}"
            )

    @property
    def suffixes(self) -> decode.Case:
        shared = dataclasses.asdict(self)
        del shared["prefix_len"]
        return decode.Case(kv_len=shared.pop("suffix_len"), **shared)

    @property
    def unshared(self) -> decode.Case:
        return dataclasses.replace(self.suffixes, kv_len=self.prefix_len + self.suffix_len, lengths="equal")


def _inputs(case: Case, device: torch.device) -> Inputs:
    """The prefix is drawn as one more sequence, and then put in front of the others."""
    suffix_lens = decode.sequence_lengths(case.suffixes)
    lengths = torch.cat([torch.tensor([case.prefix_len]), suffix_lens]).to(device)
    drawn = inputs.draw_tensors(case.unshared, lengths)
    prefix, suffixes = drawn["block_tables"].split([1, case.batch])
    prefix_pages = case.prefix_len // case.page_size
    table = torch.cat([prefix[:, :prefix_pages].expand(case.batch, -1), suffixes], dim=1)
    tensors = drawn | {
        "q": drawn["q"][1:].clone(),
        "seq_lens": drawn["seq_lens"][1:] + case.prefix_len,
        "block_tables": table[:, : prefix.shape[1]].contiguous(),
    }
    options = {"prefix_len": case.prefix_len, "scale": case.scale, "return_lse": case.return_lse}
    return inputs.laid_out(tensors, case.layout) | options


def _bytes_moved(case: Case) -> int:
    prefix = 2 * case.prefix_len * case.kv_heads * case.head_dim * itemsize(case.dtype)
    return prefix + decode.bytes_moved(case.suffixes)


def _flops(case: Case) -> int:
    return 4 * case.batch * case.prefix_len * case.heads * case.head_dim + decode.flops(case.suffixes)


def _unaware(provider: Provider) -> Provider:
    """A plain decoder, which reads the prefix once for each sequence."""
    prepare = provider.prepare or dict
    return dataclasses.replace(provider, prepare=lambda prefix_len, **given: prepare(**given))


def _with_unaware(cascades: dict[str, Provider], decoders: dict[str, Provider]) -> dict[str, Provider]:
    return cascades | {path: _unaware(provider) for path, provider in decoders.items()}


def _dropping_key(offset: int) -> Any:
    return lambda prefix_len, **given: mutants.dropping_key(max(prefix_len + offset, 0))(**given)


def _prefix_counted_twice(prefix_len: int, seq_lens: Any, block_tables: Any, **rest: Any) -> Any:
    table = torch.cat([block_tables[:, : prefix_len // rest["k_cache"].shape[2]], block_tables], dim=1)
    return references.paged_decode(seq_lens=seq_lens + prefix_len, block_tables=table, **rest)


_FIELDS = {"block_n": (32, 64, 128), "ctas_per_sm": (1, 2, 4), "num_stages": (2, 3, 4, 5)}
_SPACE: Space = {
    PrefixConfig: {**_FIELDS, "block_m": (32, 64, 128), "num_warps": (4, 8), "maxnreg": (152, 255)},
    SuffixConfig: {**_FIELDS, "num_warps": (2, 4, 8), "maxnreg": (104, 128, 255)},
}

plugin = Plugin(
    summary="paged decoding that reads a shared prefix once for the whole batch",
    case=Case,
    inputs=_inputs,
    outputs=("out", "lse"),
    reference=references.shared_prefix_decode,
    providers={
        "kcli": Provider(shared_prefix_decode, triton=True),
        "paged-decode": _unaware(
            Provider(paged_decode, note="kcli's own, unshared", triton=True, variant=True)
        ),
        "eager": references.shared_prefix_decode,
        "flashinfer": _with_unaware(flashinfer_paths.CASCADES, flashinfer_paths.DECODERS),
        "fa3": _with_unaware(fa3_paths.CASCADES, fa3_paths.DECODERS),
    },
    part=lambda case, given: inputs.part(case.unshared, given),
    mutants={
        "dropped last key of the prefix": _dropping_key(-1),
        "dropped first key of the suffix": _dropping_key(0),
        "dropped last token": with_changed_input(
            references.shared_prefix_decode, "seq_lens", lambda lengths: lengths - 1
        ),
        "accumulator not rescaled": lambda prefix_len, **given: mutants.not_rescaled(**given),
        "prefix counted twice": _prefix_counted_twice,
        "suffix pages taken as shared": with_changed_input(
            references.shared_prefix_decode, "prefix_len", lambda length: 2 * length
        ),
        "another sequence's query": with_changed_input(
            references.shared_prefix_decode, "q", lambda q: q.roll(1, dims=0)
        ),
        "given scale ignored": with_changed_input(
            references.shared_prefix_decode, "scale", lambda scale: None
        ),
    },
    bytes_moved=_bytes_moved,
    flops=_flops,
    verify_cases=[
        *in_each_dtype(
            Case(6, 320, 40, 4, 2, 64, lengths="edges", pattern="planted", return_lse=True),
            Case(3, 1104, 1100, 2, 1, 16, pattern="peaked"),  # many tiles, and no option
            Case(20, 35, 9, 7, 1, 80, 5, lengths="random", pattern="peaked", layout="sliced"),
            Case(2, 64, 300, 2, 1, 32, 32, pattern="planted", layout="token-major", scale=0.1),
        ),
        Case(pattern="planted", return_lse=True),
        Case(100, 2048, 1000, 28, 4, dtype="bf16", lengths="random", pattern="peaked"),
    ],
    full_cases=in_each_dtype(
        Case(1, 512, 20, pattern="planted"),
        Case(5, 0, 100, lengths="random"),
        Case(33, 700, 70, 6, 3, 256, 7, lengths="random", pattern="planted", layout="transposed-q"),
        Case(300, 1024, 64, 16, 16, 16, 64, lengths="edges", pattern="planted", return_lse=True),
        Case(4, 32768, 4096, lengths="random", pattern="planted"),
    ),
    bench_cases=[Case(), Case(256), Case(8), *(Case(prefix_len=n) for n in (64, 512, 32768))],
    cpu_bench_cases=[Case(4, 256, 32)],
    length_axis="prefix_len",
    batch_axis="batch",
    for_model=decoding_fields,
    sweep={"prefix_len": [64, 512, 2048, 8192, 32768]},
    cpu_sweep={"batch": [4], "prefix_len": [64, 256, 1024], "suffix_len": [32]},
    space=_SPACE,
)
