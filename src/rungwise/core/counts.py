"""Counts as people type and read them: 7B, 1.4T, 125M, 7e9, 7_000_000_000."""

import re
from decimal import Decimal
from typing import Annotated

from pydantic import BeforeValidator, Field

from rungwise.core.errors import InputError

SUFFIX_FACTORS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
LARGEST_COUNT = 10**40
_COUNT = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:E[+-]?\d{1,2})?)\s*([KMBT]?)")
_COMMA_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+")


def parse_count(text: str) -> int:
    """A whole number from its usual spellings. Suffixes are powers of ten.

    >>> parse_count("1.4T"), parse_count("7e9"), parse_count("1,024")
    (1400000000000, 7000000000, 1024)
    """
    plain = text.strip().upper().replace("_", "")
    if _COMMA_GROUPED.fullmatch(plain):
        plain = plain.replace(",", "")
    match = _COUNT.fullmatch(plain)
    count = Decimal(match[1]) * SUFFIX_FACTORS[match[2]] if match else None
    if count is None or count != count.to_integral_value():
        raise InputError(f"{text!r} is not a whole count. Write it like 7B, 125M, 7e9 or 2048.")
    if count > LARGEST_COUNT:
        raise InputError(f"{text!r:.40} is over {LARGEST_COUNT:.0e}. Check its unit.")
    return int(count)


def format_count(count: float) -> str:
    """Three significant digits with a suffix, or an exponent past trillions.

    >>> format_count(6.738e9), format_count(2048), format_count(999_999), format_count(5.76e23)
    ('6.74B', '2,048', '1M', '5.76e+23')
    """
    if count < 10_000:
        return f"{count:,.0f}"
    rounded = float(f"{count:.3g}")
    if rounded >= 1e15:
        return f"{count:.3g}"
    suffix, factor = [item for item in SUFFIX_FACTORS.items() if item[1] <= rounded][-1]
    return f"{rounded / factor:.3g}{suffix}"


def _count_from_file(value: object) -> object:
    is_plain = type(value) is int and value <= LARGEST_COUNT
    return (
        value if is_plain or not isinstance(value, str | float | int) else parse_count(str(value))
    )


Count = Annotated[int, BeforeValidator(_count_from_file), Field(gt=0)]
