"""Extracts a graph's inputs from a data frame, a list of records or a mapping, by column name."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.exceptions import DuplicateError
from narwhals.stable.v2.dependencies import is_pandas_dataframe, is_pyarrow_table

from engine.errors import InvalidArgumentError
from engine.options import format_suggestions
from engine.tensors.convert import fit_column_shape
from engine.tensors.spec import STRING, TensorSpec

_FLOAT_DTYPES = frozenset(map(np.dtype, ("float32", "float64")))
_SAFE_DTYPES: dict[type, frozenset[np.dtype[Any]]] = {
    **dict.fromkeys((float, np.float32, np.float64), _FLOAT_DTYPES),
    **dict.fromkeys((int, np.int32, np.int64), _FLOAT_DTYPES | {np.dtype("int64")}),
}
"""For each type of number, the dtypes that accept it if it is below ``_MAX_EXACT_INTEGER``."""
_MAX_EXACT_INTEGER = 2**53


class ColumnSelector:
    """The columns that one execution plan reads. Any thread may use it."""

    def __init__(
        self, subject: str, required: Sequence[TensorSpec], optional_names: Sequence[str]
    ) -> None:
        self._subject = subject
        self._required = {spec.name: spec for spec in required}
        self._required_names = frozenset(self._required)
        self._names = (*self._required, *optional_names)

    def select_columns(self, table: Any) -> dict[str, Any]:
        """The columns that name an input, in any form that ``InputValidator`` converts."""
        if isinstance(table, list | tuple) and all(isinstance(row, Mapping) for row in table):
            return self._read_records(table)
        if isinstance(table, Mapping):
            return {name: table[name] for name in self._match_names(table)}
        # For one row, wrapping a pandas or Arrow table takes longer than reading it.
        if is_pandas_dataframe(table) and len(table) == 1:
            return self._read_row(table.columns.tolist(), _read_pandas_row(table))
        if is_pyarrow_table(table) and len(table) == 1:
            return self._read_row(table.column_names, [c.to_pylist()[0] for c in table.columns])
        try:
            frame = nw.from_native(table, eager_only=True)
        except DuplicateError:
            raise self._create_duplicate_error(table) from None
        except TypeError:
            raise InvalidArgumentError(
                f"{self._subject}: inputs must be a dict from name to array, an in-memory data "
                f"frame or a list of records, got a {type(table).__name__}"
            ) from None
        if len(frame) == 1:
            return self._read_row(frame.columns, frame.rows()[0])
        return {
            name: _read_column(frame.get_column(name)) for name in self._match_names(frame.columns)
        }

    def _read_records(self, records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if len(records) == 1:
            return self._read_record(records[0])
        names = {name for record in records for name in self._names if name in record}
        names.update(self._required)
        for index, record in enumerate(records):
            if not record.keys() >= names:
                raise self._create_missing_error(sorted(names), record, f" in record {index}")
        return {name: [record[name] for record in records] for name in self._names if name in names}

    def _read_row(self, names: Sequence[Any], values: Sequence[Any]) -> dict[str, Any]:
        record = dict(zip(names, values, strict=True))
        if len(record) < len(names):
            raise self._create_duplicate_error(names)
        return self._read_record(record)

    def _read_record(self, record: Mapping[str, Any]) -> dict[str, Any]:
        get_spec = self._required.get
        return {
            name: _wrap_value(record[name], get_spec(name)) for name in self._match_names(record)
        }

    def _match_names(self, columns: Mapping[str, Any] | Sequence[str]) -> list[str]:
        names = [name for name in self._names if name in columns]
        if not self._required_names.issubset(names):
            raise self._create_missing_error(list(self._required), columns, "")
        return names

    def _create_missing_error(
        self, expected: Sequence[str], columns: Mapping[str, Any] | Sequence[str], location: str
    ) -> InvalidArgumentError:
        missing = [name for name in expected if name not in columns]
        return InvalidArgumentError(
            f"{self._subject}: missing column {', '.join(map(repr, missing))}{location}; "
            f"{format_suggestions(missing[0], map(str, columns))}"
        )

    def _create_duplicate_error(self, table: Any) -> InvalidArgumentError:
        """``table`` is an Arrow table, or iterates over its column names."""
        ((name, count),) = Counter(getattr(table, "column_names", table)).most_common(1)
        return InvalidArgumentError(f"{self._subject}: column {name!r} occurs {count} times")


def _read_pandas_row(table: Any) -> Any:
    """``iloc`` is the faster with strings, but converts integers among only floats to floats."""
    row = table.iloc[0].values
    return (row if row.dtype == STRING else table.to_numpy(object)[0]).tolist()


def _read_column(column: nw.Series[Any]) -> Any:
    if column.dtype in (nw.Categorical, nw.Enum):  # Arrow's array of one loses its nulls
        return column.to_list()
    array = column.to_numpy()
    if array.dtype == STRING and len(array) and isinstance(array[0], list | np.ndarray):
        return array.tolist()  # a vector in each row
    return array


def _wrap_value(value: Any, spec: TensorSpec | None) -> Any:
    """A column of one value. A number that needs no range check skips the general conversion."""
    if (
        spec is not None
        and spec.dtype in _SAFE_DTYPES.get(type(value), ())
        and not spec.containers
        and -_MAX_EXACT_INTEGER < value < _MAX_EXACT_INTEGER
    ):
        return np.array(value, spec.dtype, ndmin=len(fit_column_shape((1,), spec)))
    return [value]
