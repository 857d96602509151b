"""The launches of one call, and what bounds it."""

from collections.abc import Sequence
from dataclasses import dataclass

from kcli.profile.resources import Arch

_LAUNCH_US = 2  # about the least that a launch takes of the GPU
_NEAR_A_CEILING = 0.5


@dataclass(frozen=True)
class Launch:
    """Also a copy or a fill, which has only a name and times. Without a GPU there are no times."""

    name: str
    time_us: float | None = None
    """From its start, or from the end of an earlier launch that it overlaps."""
    gap_us: float | None = None
    """For which the GPU was idle before it."""
    grid: tuple[int, ...] | None = None
    warps: int | None = None
    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None
    ctas_per_sm: int | None = None
    occupancy: float | None = None
    """The share of an SM's warps that its resources allow."""


def resources(arch: Arch, warps: int, registers: int, shared_bytes: int) -> dict[str, float]:
    """A `Launch`'s fields."""
    ctas = arch.resident_ctas(warps, registers, shared_bytes)
    used = {"warps": warps, "registers": registers, "shared_bytes": shared_bytes}
    return used | {"ctas_per_sm": ctas, "occupancy": ctas * warps / arch.warps}


def bound(
    launches: Sequence[Launch],
    call_us: float,
    host_us: float,
    memory: float | None,
    tensor_cores: float | None,
) -> str:
    """One line. The last two are the call's shares of the ceilings, where the plugin counts its work."""
    shares = {"memory": memory, "tensor cores": tensor_cores}
    known = {name: share for name, share in shares.items() if share is not None}
    nearest = max(known, key=lambda name: known[name], default=None)
    reached = " and ".join(f"{share:.0%} of the ceiling for {name}" for name, share in known.items())
    overhead = sum((each.gap_us or 0) + min(each.time_us or 0, _LAUNCH_US) for each in launches)
    total = sum((each.gap_us or 0) + (each.time_us or 0) for each in launches)
    if nearest and known[nearest] >= _NEAR_A_CEILING:
        on_gpu = f"{nearest}: it reaches {reached}."
    elif 2 * overhead >= total:
        on_gpu = f"launches: starting {len(launches)}, with the gaps, takes about {overhead:.0f} µs."
    elif nearest:
        on_gpu = f"latency, or by work that is not counted: it reaches only {reached}. --ncu tells more."
    else:
        on_gpu = "its kernels. The plugin's bytes_moved and flops, or --ncu, would tell more."
    if host_us > call_us:
        return f"Bound by the host, which takes {host_us:.0f} µs a call. In a CUDA graph, by {on_gpu}"
    return f"Bound by {on_gpu}"
