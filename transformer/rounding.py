"""Rounding sizes up, so that few shapes are compiled."""


def round_up(number: float, multiple: int) -> int:
    return int(-(-number // multiple) * multiple)


def power_of_two(at_least: float) -> int:
    return 1 << max(round_up(at_least, 1) - 1, 0).bit_length()
