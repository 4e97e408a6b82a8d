"""Data frames, records and mappings as the inputs of a model with one input per column."""

import collections
import re
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import engine
from tests.support import RUNNING_SUM, f32, make_reference_runner, parse_model

MODEL = parse_model("""
    table (string[N, 1] zone, float[N, 1] weight, float[N] time, int64[N] id)
        => (string[N, 1] zone_out, float[N, 1] weight_out, float[N] time_out, int64[N] id_out) {
        zone_out = Identity(zone)
        weight_out = Identity(weight)
        time_out = Identity(time)
        id_out = Identity(id)
    }""")
COLUMNS = {
    "id": [2**60 + 1, 2, 3],
    "unused": [True, False, None],
    "time": [1735689601, 0, -(2**40) - 1],
    "weight": [0.1, None, 2.5],
    "zone": ["north", None, "süd"],
}
FEED = {
    "zone": np.array([["north"], [np.nan], ["süd"]], object),
    "weight": f32([0.1], [np.nan], [2.5]),
    "time": np.array(COLUMNS["time"]).astype(np.float32),
    "id": np.array(COLUMNS["id"]),
}


def make_records(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def encode_arrow_zone(table):
    encoded = table["zone"].cast(pa.string()).dictionary_encode()
    return table.drop_columns("zone").append_column("zone", encoded)


BASIC_FORMATS = {
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "records": make_records,
    "mapping": collections.UserDict,
}
FORMATS = {
    **BASIC_FORMATS,
    "pandas nullable": lambda c: pd.DataFrame(c).convert_dtypes(),
    "pandas arrow": lambda c: pa.table(c).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas categorical": lambda c: pd.DataFrame(c).astype({"zone": "category"}),
    "polars categorical": lambda c: pl.DataFrame(c, schema_overrides={"zone": pl.Categorical}),
    "arrow dictionary": lambda c: encode_arrow_zone(pa.table(c)),
    "dict of lists": lambda c: {name: c[name] for name in FEED},
    "dict of series": lambda c: dict(pd.DataFrame(c).convert_dtypes().drop(columns="unused")),
}


@pytest.fixture(scope="module")
def table_session():
    with engine.Session(workers=1) as session:
        session.add_graph("table", MODEL)
        yield session


def assert_matches_reference(actual, rows=slice(None)):
    expected = make_reference_runner(MODEL)({name: array[rows] for name, array in FEED.items()})
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [slice(3), slice(1), slice(1, 2), slice(2, 3), slice(0)], ids=str)
@pytest.mark.parametrize("make_table", FORMATS.values(), ids=FORMATS)
def test_table_gives_the_result_of_arrays(table_session, make_table, rows):
    table = make_table({name: values[rows] for name, values in COLUMNS.items()})
    assert_matches_reference(table_session.run_graph("table", table), rows)


def test_numeric_pandas_row_keeps_large_integers(table_session):
    table = pd.DataFrame({"id": [2**60 + 1], "weight": [0.5]})
    assert table_session.get_outputs("table", ["id_out"], table)["id_out"].tolist() == [2**60 + 1]


def test_every_interface_takes_tables(table_session):
    table = pd.DataFrame(COLUMNS)
    assert_matches_reference(table_session.submit("table", table).result())
    assert_matches_reference(next(table_session.map("table", [table])))
    with table_session.open_stream() as stream:
        assert_matches_reference(stream.run_graph("table", table))
    assert table_session.get_outputs("table", ["id_out"], table)["id_out"].tolist() == COLUMNS["id"]
    model = engine.InferenceSession(MODEL.SerializeToString())
    assert model.run(["id_out"], table)[0].tolist() == COLUMNS["id"]


@pytest.mark.parametrize("row_count", [1, 3])
@pytest.mark.parametrize("make_table", BASIC_FORMATS.values(), ids=BASIC_FORMATS)
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("Weight", 1.0, "missing column 'weight'.*'Weight'"),
        ("id", None, "input 'id' must be int64 .*missing"),
        ("id", 0.5, "input 'id' must be int64 .*not whole"),
        ("weight", 1e39, "input 'weight' must be float32 .*too large"),
        ("weight", "1.5", "input 'weight' must be float32 .*str"),
        ("time", np.datetime64("2025-01-01", "us").item(), "input 'time' must be float32"),
        ("zone", 1, "input 'zone' must be string .*int"),
    ],
)
def test_bad_column_is_named(table_session, make_table, row_count, name, value, message):
    columns = {key: values[:row_count] for key, values in COLUMNS.items() if key != name.lower()}
    with pytest.raises(engine.InvalidArgumentError, match=message):
        table_session.run_graph("table", make_table({**columns, name: [value] * row_count}))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (COLUMNS, "unknown input 'unused'"),
        ([*make_records(COLUMNS), {"id": 1, "time": 1, "zone": ""}], "'weight' in record 3"),
        (pd.DataFrame([[1, 2]], columns=["id", "id"]), "column 'id' occurs 2 times"),
        (pd.DataFrame([[1, 2]] * 2, columns=["id", "id"]), "column 'id' occurs 2 times"),
        (pa.table([[1], [2]], names=["id", "id"]), "column 'id' occurs 2 times"),
        (pl.LazyFrame(COLUMNS), "in-memory data frame or a list of records, got a LazyFrame"),
        ([1, 2], "got a list"),
    ],
)
def test_bad_table_is_refused(table_session, table, message):
    with pytest.raises(engine.InvalidArgumentError, match=re.escape(message)):
        table_session.run_graph("table", table)


@pytest.mark.parametrize("vectors", [[[1.0, 2.0]], [[1.0, 2.0], [3.0, 4.0]]])
@pytest.mark.parametrize("make_table", BASIC_FORMATS.values(), ids=BASIC_FORMATS)
def test_column_of_vectors_is_a_matrix(session, make_table, vectors):
    session.add_graph("g", parse_model("g (float[N, 2] x) => (float[N, 2] y) { y = Identity(x) }"))
    assert session.run_graph("g", make_table({"x": vectors}))["y"].tolist() == vectors


@pytest.mark.parametrize("row_count", [3, 50_000])
def test_array_of_the_declared_type_fits_one_column(session, row_count):
    session.add_graph("g", parse_model("g (float[N, 1] x) => (float[N, 1] y) { y = Identity(x) }"))
    column = np.arange(row_count, dtype=np.float32)
    for _ in range(2):
        actual = session.run_graph("g", {"x": column})["y"]
        np.testing.assert_array_equal(actual, column[:, None], strict=True)


def test_tokens_without_a_batch_axis_are_not_a_column(session):
    session.add_graph("g", parse_model("g (int64[N, L] x) => (int64[N, L] y) { y = Identity(x) }"))
    with pytest.raises(engine.InvalidArgumentError, match=re.escape("got int64 [3]")):
        session.run_graph("g", collections.UserDict(x=[101, 7, 102]))


def test_column_that_is_bound_to_a_variable_is_refused(session):
    session.add_graph("g", RUNNING_SUM, variables={"total": engine.Variable("next", f32(0))})
    with pytest.raises(engine.InvalidArgumentError, match="'total' is bound to a variable"):
        session.run_graph("g", [{"x": 1, "total": 2}])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([2**24 + 1, 0.5], f32(2**24, 0.5)),
        (np.array([2**63 - 1, -(2**63)]), f32(2**63, -(2**63))),
        ([2**70 + 1], f32(2**70)),
        ([1, None, pd.NA], f32(1, np.nan, np.nan)),
        ([Decimal("0.1")], f32(0.1)),
    ],
)
def test_value_is_rounded_into_a_float_input(session, value, expected):
    session.add_graph("g", parse_model("g (float[N] x) => (float[N] y) { y = Identity(x) }"))
    np.testing.assert_array_equal(session.run_graph("g", {"x": value})["y"], expected, strict=True)
