"""Encode one cell or label as plain values, with its exact type. The tags are stored names and never change.

Types are matched exactly, because an instance of a subclass would be loaded as its base class.
"""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from dateutil import tz
from dateutil.relativedelta import weekday

from kernels.runtime.array_types import Array


@dataclass(frozen=True)
class TaggedValue:
    """An encoded value: the `tag` selects the decoder, and `parts` are its arguments."""

    tag: str
    parts: tuple[Any, ...]


class _Codec(NamedTuple):
    """`split` returns the arguments from which `build` restores an instance of `python_class`."""

    python_class: type
    split: Callable[[Any], tuple[Any, ...]]
    build: Callable[..., Any]


def build_object_array(cells: tuple[Any, ...]) -> Array:
    """Return a one-dimensional array of `cells`, also if they are sequences."""
    return np.fromiter(cells, object, len(cells))


def _build_timestamp(utc_time: np.datetime64, zone: tzinfo | None) -> pd.Timestamp:
    timestamp = pd.Timestamp(utc_time)
    return timestamp if zone is None else timestamp.tz_localize(UTC).tz_convert(zone)


def _build_time(text: str, zone: tzinfo | None, fold: int) -> time:
    return time.fromisoformat(text).replace(tzinfo=zone, fold=fold)


def _split_timezone(zone: timezone) -> tuple[Any, ...]:
    offset = zone.utcoffset(None)
    name = zone.tzname(None)
    return (offset,) if name == timezone(offset).tzname(None) else (offset, name)


def _split_zone_info(zone: ZoneInfo) -> tuple[Any, ...]:
    if zone.key is None:
        raise TypeError(f"the time zone {zone!r} has no IANA key")
    return (zone.key,)


_OFFSET_CLASSES = {
    getattr(pd.offsets, name).__name__: getattr(pd.offsets, name) for name in pd.offsets.__all__
}
_CODECS = {
    "list": _Codec(list, tuple, lambda *items: list(items)),
    "set": _Codec(set, tuple, lambda *items: set(items)),
    "frozenset": _Codec(frozenset, tuple, lambda *items: frozenset(items)),
    "bytes": _Codec(bytes, lambda value: (value.hex(),), bytes.fromhex),
    "bytearray": _Codec(bytearray, lambda value: (value.hex(),), bytearray.fromhex),
    "complex": _Codec(complex, lambda value: (value.real, value.imag), complex),
    "decimal": _Codec(Decimal, lambda value: (str(value),), Decimal),
    "fraction": _Codec(Fraction, Fraction.as_integer_ratio, Fraction),
    "uuid": _Codec(UUID, lambda value: (value.hex,), UUID),
    "date": _Codec(date, lambda value: (value.isoformat(),), date.fromisoformat),
    "time": _Codec(
        time, lambda value: (value.replace(tzinfo=None).isoformat(), value.tzinfo, value.fold), _build_time
    ),
    "datetime": _Codec(datetime, lambda value: (value.date(), value.timetz()), datetime.combine),
    "timedelta": _Codec(timedelta, lambda value: (value.days, value.seconds, value.microseconds), timedelta),
    "timezone": _Codec(timezone, _split_timezone, timezone),
    "zoneinfo": _Codec(ZoneInfo, _split_zone_info, ZoneInfo),
    "dateutil utc": _Codec(tz.tzutc, lambda _: (), tz.tzutc),
    "dateutil offset": _Codec(
        tz.tzoffset, lambda zone: (zone.tzname(None), zone.utcoffset(None)), tz.tzoffset
    ),
    "dateutil weekday": _Codec(weekday, lambda value: (value.weekday, value.n), weekday),
    "numpy string": _Codec(np.str_, lambda value: (str.__str__(value),), np.str_),
    "numpy calendar": _Codec(
        np.busdaycalendar, lambda value: (value.weekmask, value.holidays), np.busdaycalendar
    ),
    "na": _Codec(type(pd.NA), lambda _: (), lambda: pd.NA),
    "nat": _Codec(type(pd.NaT), lambda _: (), lambda: pd.NaT),
    "pandas timestamp": _Codec(pd.Timestamp, lambda value: (value.asm8, value.tz), _build_timestamp),
    "pandas timedelta": _Codec(pd.Timedelta, lambda value: (value.asm8,), pd.Timedelta),
    "period": _Codec(
        pd.Period,
        lambda value: (value.ordinal, value.freq),
        lambda ordinal, freq: pd.Period(ordinal=ordinal, freq=freq),
    ),
    "interval": _Codec(pd.Interval, lambda value: (value.left, value.right, value.closed), pd.Interval),
}
_TAGS = {codec.python_class: tag for tag, codec in _CODECS.items()}


def encode_scalar(value: Any) -> Any:
    """Return `value` as plain values, tuples, arrays and `TaggedValue`s, or raise TypeError."""
    value_type = type(value)
    if value is None or value_type in (bool, int, float, str):
        return value
    if value_type is tuple:
        return tuple(map(encode_scalar, value))
    if value_type is np.ndarray and value.dtype.kind in "biufcmMSU":
        return value
    tag, *parts = _split_scalar(value)
    return TaggedValue(tag, encode_scalar(tuple(parts)))


def _split_scalar(value: Any) -> tuple[Any, ...]:
    """Return the tag of `value`, followed by its parts."""
    value_type = type(value)
    if tag := _TAGS.get(value_type):
        return tag, *_CODECS[tag].split(value)
    if value_type is dict:
        return "mapping", *value.items()
    if isinstance(value, np.generic) and value.dtype.kind in "biufcmM":
        return "numpy scalar", value.dtype.str, value.tobytes().hex()
    if value_type is np.ndarray and value.dtype == object:
        return "object array", value.shape, tuple(value.flat)
    if _OFFSET_CLASSES.get(value_type.__name__) is value_type:
        return "offset", value_type.__name__, value.n, value.normalize, value.kwds
    if isinstance(value, tzinfo):
        return _split_named_zone(value)
    raise TypeError(f"values of type {value_type.__module__}.{value_type.__qualname__} are not supported")


def _split_named_zone(zone: tzinfo) -> tuple[str, str]:
    """Return the tag and the IANA key of a dateutil or pytz time zone."""
    if isinstance(zone, tz.tzfile) and zone.key and tz.gettz(zone.key) == zone:
        return "dateutil zone", zone.key
    name = getattr(zone, "zone", None)
    if type(zone).__module__.startswith("pytz") and name and decode_scalar("pytz zone", name) is zone:
        return "pytz zone", name
    raise TypeError(f"the time zone {zone!r} has no IANA key")


def decode_scalar(tag: str, *parts: Any) -> Any:
    """Return the value of a `TaggedValue` from `encode_scalar`, whose `parts` are already decoded."""
    if codec := _CODECS.get(tag):
        return codec.build(*parts)
    node: list[Any] = [tag, *parts]
    match node:
        case "mapping", *items:
            return dict(items)
        case "numpy scalar", dtype, text:
            return np.frombuffer(bytes.fromhex(text), dtype)[0]
        case "object array", shape, cells:
            return build_object_array(cells).reshape(shape)
        case "offset", name, count, normalize, keywords:
            return _OFFSET_CLASSES[name](count, normalize, **keywords)
        case "dateutil zone", key:
            zone = tz.gettz(key)
            if zone is None:
                raise ValueError(f"the time zone {key!r} is unknown")
            return zone
        case "pytz zone", key:
            import pytz

            return pytz.timezone(key)
        case "timestamp", text:  # Written up to version 0.4.0.
            return pd.Timestamp(text)
    raise ValueError(f"it contains the unknown tag {tag!r}")
