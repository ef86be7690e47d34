"""Reads the times in a log. torch's stamps leave out the year, so it has to be inferred."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Protocol

DAY = 86400
_DAYS_BEFORE = tuple(accumulate((0, 31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30)))
_YEAR = 366 * DAY
_LEAP_DAY = (_DAYS_BEFORE[1] + 29) * DAY
_ZONE_STEP = 1800
_STAMP = re.compile(
    r"(?:\b[EWIF]|\d{4}[-/])(?P<month>\d\d?)[-/]?(?P<day>\d\d)[ T_]"
    r"(?P<h>\d\d):(?P<m>\d\d):(?P<s>\d\d)"
)


class Timed(Protocol):
    time: int | None


def time_of(line: str, reach: int = 60) -> int | None:
    """Return the time of a line that has glog's stamp, or one in ISO's order, near its start."""
    stamp = _STAMP.search(line, 0, reach)
    return seconds(stamp) if stamp else None


def seconds(stamp: re.Match[str]) -> int:
    """Return the seconds into the year, which is taken for a leap year until `align` is called."""
    day = _DAYS_BEFORE[(int(stamp["month"]) - 1) % 12] + int(stamp["day"])
    return ((day * 24 + int(stamp["h"])) * 60 + int(stamp["m"])) * 60 + int(stamp["s"])


def align(items: Sequence[Timed]) -> None:
    """Change the items' times so that they run on across New Year and the end of February.

    The year is a circle, and the logs begin after the longest stretch of it that has no stamp.
    """
    times = sorted({item.time for item in items if item.time})
    if not times:
        return
    around = [times[-1] - _YEAR, *times]
    _, start = max(pairwise(around), key=lambda pair: pair[1] - pair[0])
    has_leap_day = any(_LEAP_DAY <= time < _LEAP_DAY + DAY for time in times)
    year = _YEAR if has_leap_day else _YEAR - DAY

    for item in items:
        if not (time := item.time):
            continue
        if time > _LEAP_DAY and not has_leap_day:
            item.time = time - DAY
        if time < start:
            item.time = (item.time or 0) + year


def may_be_time_zones(gap: int, slack: int) -> bool:
    """Return whether two clocks in different zones could show this gap at nearly one moment."""
    return gap <= DAY + slack and (gap + slack) % _ZONE_STEP <= 2 * slack
