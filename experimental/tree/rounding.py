"""Launchers round with these. Triton's own take microseconds a call on the host."""


def cdiv(total: int, each: int) -> int:
    return -(-total // each)


def next_power_of_2(number: int) -> int:
    return 1 << max(0, number - 1).bit_length()
