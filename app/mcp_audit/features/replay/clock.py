"""Finds times in text, and tells whether they were read from the clock while a run took place."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from itertools import accumulate, product
from typing import Final

from msgspec import Struct

NEAR: Final = 60
"""How many seconds a time may lie before or after a call."""
_LEAD_SLACK: Final = 5
"""By how many seconds two times may differ in how far they lie ahead of their calls."""

_DAY: Final = 86_400
_MONTHS: Final = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_WEEKDAYS: Final = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_USUAL_ZONES: Final = frozenset({0, None})
"""As offsets in seconds. None stands for the zone of the machine that recorded the run."""
_ALL_ZONES: Final = _USUAL_ZONES.union(range(-12 * 3600, 14 * 3600 + 1, 1800))

_MONTH = f"(?P<month>{'|'.join([*_MONTHS, *(name[:3] for name in _MONTHS)])})"
_WEEKDAY = f"(?:(?P<weekday>{'|'.join([*_WEEKDAYS, *(name[:3] for name in _WEEKDAYS)])}),? )?"
_YEAR, _DAY_OF_MONTH = r"(?P<year>\d{4})", r"(?P<day>\d\d?)"
_TIME = (
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:\.\d{1,9}|,\d{3})?)?(?:\s?(?P<half>[AP]M|[ap]m))?"
    r"(?P<zone>Z|(?: ?(?:UTC|GMT)| )?[+-][01]\d:?(?:00|30|45)| ?(?:UTC|GMT))?"
)
_AND_TIME = f"(?:(?:T|,? (?:at )?){_TIME})?"
_FORMS: Final = [
    re.compile(form)
    for form in (
        rf"{_WEEKDAY}{_YEAR}[-/](?P<month>\d\d)[-/](?P<day>\d\d){_AND_TIME}",
        rf"{_WEEKDAY}{_MONTH}  ?{_DAY_OF_MONTH} {_TIME} {_YEAR}",
        rf"{_WEEKDAY}{_MONTH} {_DAY_OF_MONTH},? {_YEAR}{_AND_TIME}",
        rf"{_WEEKDAY}{_DAY_OF_MONTH} {_MONTH},? {_YEAR}{_AND_TIME}",
        rf"(?P<month>\d\d?)/{_DAY_OF_MONTH}/{_YEAR}{_AND_TIME}",
        rf"{_DAY_OF_MONTH}[./](?P<month>\d\d?)[./]{_YEAR}{_AND_TIME}",
        rf"{_YEAR}(?P<month>\d\d)(?P<day>\d\d)[T_-]?(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)(?P<zone>Z)?",
        _TIME,
        r"(?P<epoch>[1-9]\d{9})(?:(?P<unit>(?:\d{3}){1,3})|\.\d+)?",
    )
]
TIME: Final = re.compile(
    rf"(?<![0-9A-Za-z])(?:{'|'.join(re.sub(r'[(][?]P<[a-z]+>', '(?:', form.pattern) for form in _FORMS)})(?![0-9])"
)
"""A date, a time of day, both, or a Unix time in seconds, milliseconds, microseconds or nanoseconds."""


class Clock:
    """When a run's calls took place, in Unix seconds."""

    def __init__(self, spans: Iterable[tuple[float, float]], utc_offset: int | None = None) -> None:
        """Without `utc_offset`, the run's zone is this machine's."""
        self._utc_offset = utc_offset
        ordered = sorted(spans)
        self._starts = [start for start, _ in ordered]
        self._latest_ends = list(accumulate((end for _, end in ordered), max))
        self.start = int(self._starts[0]) if ordered else 0

    def days(self) -> range:
        """The midnights, in UTC, of the days that the run touched in any zone."""
        if not self._starts:
            return range(0)
        return range((self.start // _DAY - 1) * _DAY, int(self._latest_ends[-1]) + _DAY, _DAY)

    def is_near(self, start: float, end: float, slack: float) -> bool:
        begun = bisect_right(self._starts, end + slack)
        return begun > 0 and self._latest_ends[begun - 1] + slack >= start

    def lead(self, start: float, end: float) -> tuple[float, float]:
        """The least and the most that a time in this span lay in the future when it was written."""
        return max(0, start - max(self._latest_ends[-1:], default=0)), max(0, end - self.start)

    def utc_offset(self, seconds: int) -> int:
        return _local_offset(seconds) if self._utc_offset is None else self._utc_offset


class _Reading(Struct, frozen=True):
    """One way to read a time."""

    form: tuple[int, int, bool]
    """Equal for times that are written alike."""
    seconds: int
    """Since 1970, as if its zone were UTC. Without a date, since midnight."""
    precision: int
    has_date: bool
    offset: int | None
    """None if it names no zone."""

    def zones_near(self, clock: Clock) -> dict[int | None, int]:
        """The zones that put it near the clock, each with the Unix time that it then is.

        Only a date with seconds is exact enough to try every zone.
        """
        is_exact = self.offset is None and self.has_date and self.precision == 1
        return {zone: at for zone in (_ALL_ZONES if is_exact else _USUAL_ZONES) if (at := self.near(clock, zone))}

    def near(self, clock: Clock, assumed_offset: int | None) -> int | None:
        for midnight in (0,) if self.has_date else clock.days():
            start = self.seconds + midnight
            offset = assumed_offset if self.offset is None else self.offset
            start -= clock.utc_offset(start) if offset is None else offset
            if clock.is_near(start, start + self.precision, 0 if self.precision == _DAY else NEAR):
                return start
        return None


def are_current(
    old: str, new: str, old_clock: Clock, new_clock: Clock, calls: tuple[Clock, Clock] | None = None
) -> bool:
    """Whether both are times, written alike, and each is near the clock of its own run.

    One that lies ahead of its call, as an expiry does, must lie as far ahead in the other run.
    """
    old_call, new_call = calls or (old_clock, new_clock)
    for was, now in _written_alike(old, new):
        near = product(was.zones_near(old_clock).items(), now.zones_near(new_clock).items())
        for (old_zone, old_at), (new_zone, new_at) in near:
            if old_zone == new_zone or {old_zone, new_zone} <= _USUAL_ZONES:
                leads = old_call.lead(old_at, old_at + was.precision), new_call.lead(new_at, new_at + now.precision)
                if max(least for least, _ in leads) <= min(most for _, most in leads) + _LEAD_SLACK:
                    return True
    return False


def may_differ_by_zone(old: str, new: str, old_clock: Clock, new_clock: Clock) -> bool:
    """Whether both are local times that are current only in different zones."""
    for was, now in _written_alike(old, new):
        if was.offset is None and was.precision < _DAY:
            old_zones = {zone for zone in _ALL_ZONES if was.near(old_clock, zone)}
            new_zones = {zone for zone in _ALL_ZONES if now.near(new_clock, zone)}
            if old_zones and new_zones and old_zones.isdisjoint(new_zones):
                return True
    return False


def moved(text: str, clock: Clock, seconds: int, to: Clock | None = None) -> str:
    """If the time is near the clock, the one so many seconds later, written alike. Otherwise the text itself.

    A local time is also moved into the zone of `to`.
    """
    for found, reading in _matches(text):
        if not (zones := reading.zones_near(clock)):
            continue
        if to and None in zones and 0 not in zones:
            seconds += to.utc_offset(to.start) - clock.utc_offset(clock.start)
        if "epoch" in found.re.groupindex:
            return f"{reading.seconds + seconds}{text[10:]}"
        start = clock.start if reading.precision == _DAY else reading.seconds
        moment = datetime.fromtimestamp(start + seconds, UTC)
        for name, field in sorted(_fields(found, moment).items(), key=lambda each: -found.start(each[0])):
            text = text[: found.start(name)] + field + text[found.end(name) :]
        break
    return text


def _written_alike(old: str, new: str) -> list[tuple[_Reading, _Reading]]:
    return [(was, now) for (_, was), (_, now) in product(_matches(old), _matches(new)) if was.form == now.form]


def _matches(text: str) -> Iterable[tuple[re.Match[str], _Reading]]:
    """`1/2/2027` has two."""
    for number, form in enumerate(_FORMS):
        if found := form.fullmatch(text):
            try:
                yield found, _reading(number, found.groupdict())
            except ValueError:
                continue


def _reading(number: int, parts: dict[str, str | None]) -> _Reading:
    if epoch := parts.get("epoch"):
        return _Reading((number, len(parts["unit"] or ""), False), int(epoch), 1, True, 0)
    year, day, hour, minute, second = (
        int(parts.get(name) or 0) for name in ("year", "day", "hour", "minute", "second")
    )
    if half := parts.get("half"):
        hour = hour % 12 + 12 * (half.upper() == "PM")
    month = parts.get("month") or "1"
    month_number = int(month) if month.isdigit() else [name[:3] for name in _MONTHS].index(month[:3]) + 1
    has_date = "year" in parts
    date = (year, month_number, day) if has_date else (1970, 1, 1)
    seconds = int(datetime(*date, hour, minute, second, tzinfo=UTC).timestamp())
    precision = 1 if parts["second"] else 60 if parts["hour"] else _DAY
    offset = _offset(zone) if (zone := parts["zone"]) else None
    return _Reading((number, precision, offset is None), seconds, precision, has_date, offset)


def _offset(zone: str) -> int:
    found = re.search(r"([+-])(\d\d):?(\d\d)", zone)
    return int(f"{found[1]}1") * (int(found[2]) * 3600 + int(found[3]) * 60) if found else 0


def _local_offset(seconds: int) -> int:
    if not _DAY < seconds < 2**33:
        return 0
    return int((datetime.fromtimestamp(seconds).astimezone().utcoffset() or timedelta()).total_seconds())


def _fields(found: re.Match[str], moment: datetime) -> dict[str, str]:
    """The moment's fields, each spelt as in the match."""
    written = {name: text for name, text in found.groupdict().items() if text and name != "zone"}
    fields = {}
    for name, text in written.items():
        if name == "half":
            half = "PM" if moment.hour >= 12 else "AM"
            fields[name] = half if text.isupper() else half.lower()
        elif not text.isdigit():
            word = _MONTHS[moment.month - 1] if name == "month" else _WEEKDAYS[moment.weekday()]
            fields[name] = word[:3] if len(text) == 3 else word
        else:
            value = (moment.hour - 1) % 12 + 1 if name == "hour" and "half" in written else getattr(moment, name)
            fields[name] = str(value).zfill(len(text))
    return fields
