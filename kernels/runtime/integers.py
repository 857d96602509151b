"""Sizing grids and tiles. Triton's own helpers are JIT wrappers, which cost microseconds a call."""


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
