"""`save` and `load` restore every pandas dtype, index and cell exactly, or `save` raises."""

import datetime as dt
import json
from decimal import Decimal
from enum import IntEnum
from fractions import Fraction
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from dateutil import tz
from dateutil.relativedelta import MO
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies
from pandas.testing import assert_frame_equal, assert_index_equal
from pandas.tseries.holiday import USFederalHolidayCalendar

from kernels.data.observed import Observed
from kernels.solver.dense_model import Dense
from kernels.solver.result import HISTORY_DTYPE
from rankfill import load, save
from rankfill.auto.result import AutoCompletion

ROW_COUNT = 4
ZONES = [
    dt.UTC,
    dt.timezone(dt.timedelta(hours=5, minutes=30), "IST"),
    ZoneInfo("Europe/Oslo"),
    tz.gettz("America/New_York"),
    tz.tzutc(),
    tz.tzoffset("custom", -3600),
]
CELLS = [
    *(None, True, 2**70, -0.0, np.nan, "é\0", pd.NA, pd.NaT, 1 + 2j, b"\0\xff", bytearray(b"a")),
    *(Decimal("1.10"), Decimal("NaN"), Fraction(1, 3), UUID(int=5), {1}, frozenset({2})),
    *([1, (2, [3])], (1, 2), (), {"a": [1], (1, 2): None}, np.arange(2), np.array([["a", None]])),
    *(
        np.float32(0.1),
        np.float64(2),
        np.uint64(2**63),
        np.True_,
        np.str_("a"),
        np.datetime64("2024-01", "M"),
    ),
    *(dt.date(1, 1, 1), dt.time(1, 2, 3, 4, dt.UTC), dt.timedelta(-1, 2, 3), dt.datetime(9999, 1, 1)),
    dt.datetime(2024, 10, 27, 2, 30, tzinfo=ZoneInfo("Europe/Oslo"), fold=1),
    *(pd.Timestamp(1_730_000_000_000_000_001, tz=zone) for zone in ZONES),
    *(pd.Timedelta(1), pd.Period("2024Q1", "Q-MAR"), pd.Interval(0, 1.5, "both"), pd.DateOffset(days=2)),
]
OFFSETS = [
    pd.DateOffset(),
    pd.DateOffset(months=1),
    pd.DateOffset(weeks=1, weekday=MO(2)),
    pd.offsets.BusinessDay(offset=dt.timedelta(hours=1)),
    pd.offsets.BusinessHour(start="08:00", end="11:00"),
    pd.offsets.CustomBusinessDay(holidays=["2024-01-16", "2030-01-02"]),
    pd.offsets.CustomBusinessDay(weekmask="Mon Wed Sun"),
    pd.offsets.CustomBusinessDay(calendar=USFederalHolidayCalendar()),
    pd.offsets.CustomBusinessDay(calendar=np.busdaycalendar("1100000", ["2024-01-16"])),
    pd.offsets.CustomBusinessHour(holidays=["2024-01-15"]),
    pd.offsets.CustomBusinessMonthEnd(holidays=["2024-01-31"]),
    pd.offsets.MonthEnd(normalize=True),
    pd.offsets.Easter(),
    pd.offsets.FY5253Quarter(),
    pd.offsets.SemiMonthEnd(day_of_month=10),
    pd.offsets.Week(),
    pd.offsets.Minute(-90),
]


def build_result(frame):
    """Return a result that contains `frame`, without running a solver."""
    observed = Observed((1, 1), np.array([0, 1]), (np.zeros(1, np.int32),), np.ones(1))
    return AutoCompletion(Dense(np.ones((1, 1))), True, np.zeros(1, HISTORY_DTYPE), observed, None, frame)


def save_and_load(frame, directory):
    save(build_result(frame), directory / "fit.npz")
    return load(directory / "fit.npz").frame


def describe_cells(values):
    """Return the types and the representations, which distinguish equal values such as 1 and 1.0."""
    return [(type(cell), repr(cell)) for cell in values]


def generate_columns(cells, dtype):
    rows = st.lists(st.none() | cells, min_size=ROW_COUNT, max_size=ROW_COUNT)
    return rows.map(lambda values: pd.Series(values, dtype=dtype))


def generate_arrow_columns(cells, arrow_type):
    rows = st.lists(st.none() | cells, min_size=ROW_COUNT, max_size=ROW_COUNT)
    return rows.map(lambda values: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values, arrow_type))))


def generate_numpy_columns(dtype, elements=None):
    return numpy_strategies.arrays(dtype, ROW_COUNT, elements=elements).map(pd.Series)


def generate_categoricals(columns):
    def categorize(column, ordered):
        # The categories are unsorted, and any after the second are unused.
        categories = pd.Index(column.dropna().unique(), dtype=column.dtype)[::-1]
        codes = [k if k < len(categories) else -1 for k in (1, 0, -1, 1)]
        return pd.Series(pd.Categorical.from_codes(codes, categories, ordered))

    return st.builds(categorize, columns, st.booleans())


INTEGERS = st.integers(-(2**63), 2**63 - 1)
SMALL_INTEGERS = st.integers(0, 100)
DATES = st.dates(dt.date(1900, 1, 1), dt.date(2200, 1, 1))
DATETIMES = st.datetimes(dt.datetime(1900, 1, 1), dt.datetime(2200, 1, 1))
UNITS = ["s", "ms", "us", "ns"]
NUMPY_TYPES = ["bool", "int8", "int64", "uint64", "float16", "float32", "float64", "complex128"]
ZONED_COLUMNS = st.builds(
    lambda column, unit, zone: column.dt.as_unit(unit).dt.tz_convert(zone),
    generate_columns(DATETIMES, "datetime64[us, UTC]"),
    st.sampled_from(UNITS),
    st.sampled_from(ZONES),
)
INTERVAL_COLUMNS = st.builds(
    lambda breaks, dtype, closed: pd.Series(
        pd.IntervalIndex.from_breaks(np.array(sorted(breaks)).astype(dtype), closed)
    ),
    st.sets(SMALL_INTEGERS, min_size=ROW_COUNT + 1, max_size=ROW_COUNT + 1),
    st.sampled_from(["int64", "float64", "datetime64[s]", "timedelta64[ns]"]),
    st.sampled_from(["left", "right", "both", "neither"]),
)
COLUMNS = {
    "numpy": st.one_of(*map(generate_numpy_columns, NUMPY_TYPES)),
    "datetime": st.one_of(generate_columns(DATES, f"datetime64[{unit}]") for unit in UNITS),
    "timedelta": st.one_of(generate_columns(SMALL_INTEGERS, f"timedelta64[{unit}]") for unit in UNITS),
    "zoned": ZONED_COLUMNS,
    "period": st.one_of(
        generate_columns(DATES.map(str), f"period[{alias}]") for alias in ("2D", "Q-MAR", "W")
    ),
    "interval": INTERVAL_COLUMNS,
    "nullable": st.one_of(
        generate_columns(INTEGERS, "Int64"),
        generate_columns(SMALL_INTEGERS, "UInt8"),
        generate_columns(st.booleans(), "boolean"),
        generate_columns(st.floats(), "Float64"),
        generate_columns(st.floats(width=32), "Float32"),
    ),
    "string": st.one_of(
        generate_columns(st.text(), pd.StringDtype(storage, na_value))
        for storage in ("python", "pyarrow")
        for na_value in (np.nan, pd.NA)
    ),
    "arrow": st.one_of(
        generate_arrow_columns(INTEGERS.map(Decimal), pa.decimal128(38, 10)),
        generate_arrow_columns(INTEGERS.map(Decimal), pa.decimal256(60, 2)),
        generate_arrow_columns(INTEGERS, pa.int64()),
        generate_arrow_columns(st.text(), pa.string()),
        generate_arrow_columns(st.text(), pa.dictionary(pa.int8(), pa.string())),
        generate_arrow_columns(st.binary(), pa.large_binary()),
        generate_arrow_columns(DATES, pa.date64()),
        generate_arrow_columns(DATETIMES, pa.timestamp("s", "Europe/Oslo")),
        generate_arrow_columns(SMALL_INTEGERS, pa.time32("s")),
        generate_arrow_columns(st.none(), pa.null()),
    ),
    "categorical": generate_categoricals(
        generate_columns(INTEGERS, "Int64")
        | generate_numpy_columns("int64")
        | generate_columns(st.text("abc"), "str")
        | generate_columns(SMALL_INTEGERS | DATES, object)
        | ZONED_COLUMNS
        | INTERVAL_COLUMNS
    ),
    "object": generate_columns(INTEGERS | st.text() | DATES | st.tuples(INTEGERS, st.text()), object),
    "nested": st.one_of(
        generate_arrow_columns(st.lists(INTEGERS), pa.list_(pa.int64())),
        generate_arrow_columns(st.fixed_dictionaries({"a": st.text()}), pa.struct({"a": pa.string()})),
    ),
    "sparse": st.builds(
        lambda column, fill_value, kind: pd.Series(
            pd.arrays.SparseArray(column.to_numpy(), fill_value=fill_value, kind=kind, dtype=column.dtype)
        ),
        generate_numpy_columns("float64", st.sampled_from([0.0, 1.0, np.nan]))
        | generate_columns(st.just(pd.Timestamp(0)), object),
        st.sampled_from([0.0, np.nan]),
        st.sampled_from(["integer", "block"]),
    ),
}


@pytest.mark.parametrize("family", COLUMNS)
@seed(0)
@settings(max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_round_trip_preserves_dtype_and_values(family, data, tmp_path):
    column = data.draw(COLUMNS[family])
    frame = pd.DataFrame({"values": column})
    if family not in ("nested", "sparse") and column.dtype != np.float16:
        frame.index = pd.Index(column, dtype=column.dtype, name="labels")
    loaded = save_and_load(frame, tmp_path)
    assert_frame_equal(loaded, frame, check_exact=True, check_index_type=True)
    assert repr(loaded["values"].dtype) == repr(column.dtype)
    assert describe_cells(loaded["values"]) == describe_cells(column)
    assert describe_cells(loaded.index) == describe_cells(frame.index)


def test_object_cells_keep_their_types(tmp_path):
    frame = pd.DataFrame({"cells": pd.Series(CELLS, dtype=object)})
    assert describe_cells(save_and_load(frame, tmp_path)["cells"]) == describe_cells(CELLS)


@pytest.mark.parametrize("offset", OFFSETS, ids=repr)
def test_index_keeps_its_frequency(offset, tmp_path):
    index = pd.date_range("2024-01-15", periods=6, freq=offset)
    loaded = save_and_load(pd.DataFrame({"a": 0}, index), tmp_path).index
    assert_index_equal(loaded, index, exact=True)
    assert loaded.freq == offset
    assert loaded[0] + 300 * loaded.freq == index[0] + 300 * offset


@pytest.mark.parametrize(
    "index",
    [
        pd.MultiIndex(
            [["b", "a", "unused"], [2**60 + 1, 1]], [[0, 1, -1], [0, -1, 1]], names=[("x", 1), None]
        ),
        pd.MultiIndex.from_arrays([["a", "b"]]),
        pd.MultiIndex.from_product([pd.date_range("2024", periods=2), pd.cut([1, 2], 2)]),
        pd.Index([(1, 2), (3, 4)], tupleize_cols=False, name=dt.date(2024, 1, 1)),
        pd.Index(["a", "a"], dtype=object),
        pd.Index([pd.Timestamp(0), pd.Timestamp(1)], dtype=object),
        pd.timedelta_range(0, periods=3, freq="90s"),
        pd.RangeIndex(9, 0, -4, name=np.int8(3)),
    ],
    ids=lambda index: type(index).__name__,
)
def test_row_and_column_labels_are_restored(index, tmp_path):
    frame = pd.DataFrame(np.eye(len(index)), index, index)
    loaded = save_and_load(frame, tmp_path)
    assert_frame_equal(loaded, frame, check_index_type=True, check_column_type=True)
    assert repr(getattr(loaded.index, "levels", None)) == repr(getattr(index, "levels", None))
    assert describe_cells(loaded.columns.names) == describe_cells(index.names)


def test_attrs_and_flags_are_restored(tmp_path):
    frame = pd.DataFrame({"a": [1]}).set_flags(allows_duplicate_labels=False)
    frame.attrs = {"units": ["m"], "date": dt.date(2024, 1, 1)}
    loaded = save_and_load(frame, tmp_path)
    assert loaded.attrs == frame.attrs
    assert not loaded.flags.allows_duplicate_labels


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame({"a": [object()]}), r"column 'a'.*builtins\.object"),
        (pd.DataFrame({"a": pd.Series([IntEnum("Size", "S").S], dtype=object)}), r"column 'a'.*Size"),
        (pd.DataFrame({"a": [1]}, pd.Index([print], name="key")), r"labels.*'key'.*builtin_function"),
        (pd.DataFrame({"a": [pd.Timestamp(0, tz=tz.tzlocal())]}), r"column 'a'.*tzlocal"),
    ],
)
def test_unsupported_value_raises_and_leaves_the_target_unchanged(frame, message, tmp_path):
    path = tmp_path / "fit.npz"
    path.write_bytes(b"previous")
    with pytest.raises(TypeError, match=message):
        save(build_result(frame), path)
    assert path.read_bytes() == b"previous"
    assert list(tmp_path.iterdir()) == [path]


def test_frequency_that_the_pandas_constructor_rejects_is_restored(tmp_path):
    # Month ends drift, so every second date does not conform to the doubled offset that pandas assigns.
    index = pd.date_range("2024-01-31", periods=6, freq=pd.DateOffset(months=1))[::2]
    loaded = save_and_load(pd.DataFrame({"a": 0}, index), tmp_path).index
    assert list(loaded) == list(index)
    assert loaded.freq == index.freq


def test_save_raises_if_load_would_reject_the_file(tmp_path):
    frame = pd.DataFrame({"a": [0]})
    frame.index = pd.MultiIndex([["a"]], [[5]], verify_integrity=False)
    with pytest.raises(TypeError, match="load could not restore"):
        save(build_result(frame), tmp_path / "fit.npz")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("column", "alias"),
    [
        (pd.Series([Decimal("1.5")], dtype=pd.ArrowDtype(pa.decimal128(5, 2))), None),
        (pd.Series(pd.to_datetime(["2024-01-15", "2024-02-15"])), "<DateOffset: months=1>"),
        (pd.Series(pd.to_datetime(["2024-01-15", "2024-01-17"])), "C"),
    ],
)
def test_parquet_labels_with_incomplete_metadata_are_loaded(column, alias, tmp_path):
    """Version 0.4.0 wrote every index as Parquet, with the name of its dtype and a frequency alias."""
    path = tmp_path / "fit.npz"
    save(build_result(None), path)
    with np.load(path) as archive:
        arrays = dict(archive)
    tree = json.loads(arrays["tree"].tobytes())
    values = {"pandas": {"tuple": ["column", {"array": "parquet"}, str(column.dtype)]}}
    index = {"pandas": {"tuple": ["index", {"tuple": [values]}, {"tuple": [None]}, alias]}}
    tree["content"]["AutoCompletion"]["frame"] = index
    arrays["tree"] = np.frombuffer(json.dumps(tree).encode(), np.uint8)
    np.savez(path, parquet=np.frombuffer(column.to_frame("values").to_parquet(), np.uint8), **arrays)
    assert_index_equal(load(path).frame, pd.Index(column), exact=True)
