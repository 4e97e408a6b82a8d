"""What a job may be given: every conversion, and every refusal."""

import enum
import math
import types
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import engine
from engine.tensors.convert import ConversionError, to_tensor
from engine.tensors.spec import TensorSpec
from tests.graphs.models import identity, layers
from tests.support import DOUBLE, TIMEOUT_SECONDS, f32, occupy_workers, parse_model


class ArrayLike:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


class Colour(str, enum.Enum):  # noqa: UP042 (its str() is not its value)
    RED = "red"


GRID = np.arange(12, dtype=np.float32).reshape(3, 4)
MASKED = np.ma.array([1.0, 2.0], mask=[0, 1])

ACCEPTED = [
    ("int64", np.array([1, -2], np.int32), [1, -2]),
    ("int64", np.array([1.0, -2.0]), [1, -2]),
    ("int64", np.array([2**63 - 1], np.uint64), [2**63 - 1]),
    ("int64", np.array([1, 2], ">i8"), [1, 2]),
    ("int64", [2**53 + 1, 1.0], [2**53 + 1, 1]),
    ("int64", [np.array(2**60 + 1), np.float32(1)], [2**60 + 1, 1]),
    ("int64", 16000, 16000),
    ("int64", True, 1),
    ("int64", [], []),
    ("int64", range(3), [0, 1, 2]),
    ("uint64", [2**64 - 1, 0], [2**64 - 1, 0]),
    ("uint8", np.array([0, 255]), [0, 255]),
    ("bool", [0, 1], [False, True]),
    ("float32", np.array([0.1]), [np.float32(0.1)]),
    ("float32", np.array([1e-300, np.inf]), [0, np.inf]),
    ("float32", [np.array(np.inf), 1], [np.inf, 1]),
    ("float32", [2**24, 2**100, 0.5], [2**24, 2**100, 0.5]),
    ("float32", np.array([1.5], ml_dtypes.bfloat16), [1.5]),
    ("float32", np.array([1, 2.5], object), [1, 2.5]),
    ("float32", np.float64(2), 2),
    ("float32", GRID.astype(">f4"), GRID.tolist()),
    ("float32", np.asfortranarray(GRID), GRID.tolist()),
    ("float32", GRID[::-1, ::2], GRID[::-1, ::2].tolist()),
    ("float32", np.broadcast_to(f32(3), (50_000,)), [3] * 50_000),
    ("float32", np.arange(50_000, dtype=">f4")[::-1], list(range(49_999, -1, -1))),
    ("float32", ArrayLike(GRID), GRID.tolist()),
    ("float32", list(GRID), GRID.tolist()),
    ("float32", memoryview(GRID), GRID.tolist()),
    ("float16", np.array([65504.0]), [65504]),
    ("object", "é", "é"),
    ("object", ["a\0", "", "a\0b"], ["a\0", "", "a\0b"]),
    ("object", np.array(["ab", "c"]), ["ab", "c"]),
    ("object", np.array([b"ab", "é".encode()]), ["ab", "é"]),
    ("object", np.array(["ab"], np.dtypes.StringDType()), ["ab"]),
    ("object", [Colour.RED], ["red"]),
    ("object", [], []),
]

REFUSED = [
    ("int64", [1.5], "not whole"),
    ("int64", np.array([np.nan]), "not whole"),
    ("int64", np.array([np.inf]), "not whole"),
    ("int64", np.array([2.0**63]), "out of range"),
    ("int64", np.array([2**63], np.uint64), "out of range"),
    ("int64", 2**70, "cannot hold"),
    ("int32", np.array([2**31]), "out of range"),
    ("uint8", -1, "out of range"),
    ("bool", [2], "out of range"),
    ("bool", [0.5], "not whole"),
    ("float64", [10**400], "too large"),
    ("float16", np.array([70_000]), "too large"),
    ("float32", np.array([1e39]), "too large"),
    ("float16", f32(70_000), "too large"),
    ("float32", np.array([1j]), "complex128"),
    ("float32", MASKED, "masked"),
    ("float32", [MASKED], "masked"),
    ("float32", [[1, np.ma.masked]], "masked"),
    ("float32", ArrayLike(MASKED), "masked"),
    ("float32", [[1], [1, 2]], "not an array"),
    ("float32", None, "got None"),
    ("float32", {"a": 1}, "a dict"),
    ("float32", iter([1]), "a list_iterator"),
    ("int64", [1, None], "missing"),
    ("float32", ["1"], "str"),
    ("float32", np.array(["1"]), "str"),
    ("float32", b"1234", "bytes"),
    ("int64", np.array([1], "M8[s]"), "datetime"),
    ("int64", np.array([np.timedelta64(1, "ns")], object), "timedelta"),
    ("object", ["a", 1], "int"),
    ("object", np.array([1]), "int64"),
    ("object", [b"\xff"], "UTF-8"),
    ("object", ["\ud800"], "UTF-8"),
]


@pytest.fixture(scope="module")
def identity_session():
    with engine.Session(workers=1) as session:
        for dtype in {case[0] for case in ACCEPTED + REFUSED}:
            session.add_graph(dtype, identity(dtype))
        yield session


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize(("dtype", "value", "expected"), ACCEPTED)
def test_accepted(identity_session, dtype, value, expected, copy):
    result = identity_session.run_graph(dtype, {"x": value}, copy=copy)["y"]
    assert (result.dtype, result.tolist()) == (dtype, expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("dtype", "value", "cause"), REFUSED)
def test_refused_at_submission(identity_session, dtype, value, cause):
    message = f"^graph '{dtype}': input 'x' must be .*{cause}"
    with pytest.raises(engine.InvalidArgumentError, match=message):
        identity_session.run_graph_async(dtype, {"x": value})


INTEGERS = ["bool", *(f"{u}int{n}" for u in ("", "u") for n in (4, 8, 16, 32, 64))]
FLOATS = ["float16", "float32", "float64", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
EDGES = st.builds(
    lambda sign, power, offset: sign * 2**power + offset,
    st.sampled_from([1, -1]),
    st.sampled_from([0, 3, 4, 7, 8, 9, 11, 15, 16, 24, 31, 32, 53, 63, 64]),
    st.integers(-2, 2),
)
NUMBERS = st.one_of(EDGES, EDGES.map(float), st.floats(), st.floats(-500, 500))


def is_lossless(number, dtype):
    """The rule, in exact arithmetic. ``None`` where rounding may or may not overflow."""
    if dtype.name in INTEGERS:
        info = types.SimpleNamespace(min=0, max=1) if dtype.kind == "b" else ml_dtypes.iinfo(dtype)
        return math.isfinite(number) and number == int(number) and info.min <= number <= info.max
    info = ml_dtypes.finfo(dtype)
    if not math.isfinite(number):
        return math.isnan(number) or dtype.name != "float8_e4m3fn"
    size, largest = abs(Fraction(number)), Fraction(float(info.max))
    return True if size <= largest else False if size > largest * Fraction(9, 8) else None


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(max_examples=1500, derandomize=True, deadline=None, database=None)
@given(
    st.lists(NUMBERS, min_size=1, max_size=3),
    st.sampled_from([None, "object", *INTEGERS, *FLOATS, ">i8", ">f8"]),
    st.sampled_from(INTEGERS + FLOATS).map(np.dtype),
)
def test_a_cast_is_made_exactly_when_it_loses_only_float_precision(numbers, source, target):
    value = numbers
    if source == "object":
        value = np.array(numbers, object)
    elif source is not None:
        source = np.dtype(source)
        kind = int if source.name in INTEGERS else float
        representable = [kind(n) for n in numbers if is_lossless(n, source.newbyteorder("="))]
        value = np.array(representable, object).astype(source)
        numbers = [kind(n) for n in value.tolist()]
    lossless_flags = [is_lossless(number, target) for number in numbers]
    try:
        result = to_tensor(value, TensorSpec("x", target, None))
    except ConversionError:
        assert not all(lossless_flags)
        return
    assert False not in lossless_flags
    assert result.dtype == target
    for number, actual in zip(numbers, result.tolist(), strict=True):
        if target.name in INTEGERS:
            assert actual == number
        else:
            info = ml_dtypes.finfo(target)
            margins = {"rel": float(info.eps), "abs": float(info.smallest_subnormal)}
            assert actual == pytest.approx(number, nan_ok=True, **margins)


def test_names_rank_and_fixed_sizes(session):
    text = "g (int64[batch, 2] ids, float rate) => (int64[batch, 2] y) { y = Identity(ids) }"
    session.add_graph("g", parse_model(text))
    valid_inputs = {"ids": np.ones((1, 2), np.int64), "rate": 1}
    assert session.run_graph("g", types.MappingProxyType(valid_inputs))["y"].tolist() == [[1, 1]]
    for inputs, message in [
        (
            {**valid_inputs, "ids": f32(1, 2)},
            "input 'ids' must be int64 [batch, 2], got float32 [2]",
        ),
        (
            {**valid_inputs, "ids": np.ones((1, 3), np.int64)},
            "must be int64 [batch, 2], got int64 [1, 3]",
        ),
        ({**valid_inputs, "rate": f32(1)}, "input 'rate' must be float32 [], got float32 [1]"),
        ({"rate": 1}, "missing input 'ids'"),
        ({"idz": valid_inputs["ids"], "rate": 1}, "unknown input 'idz'"),
        ({**valid_inputs, 3: 1}, "unknown input 3"),
        (valid_inputs["ids"], "must be a dict"),
        (None, "must be a dict"),
    ]:
        with pytest.raises(engine.InvalidArgumentError, match=r"^graph 'g': ") as caught:
            session.run_graph_async("g", inputs)
        assert message in str(caught.value)


def test_dimensions_of_one_name_may_differ(session):
    session.add_graph(
        "g", parse_model("g (float[N] a, float[N] b) => (float[N] y) { y = Add(a, b) }")
    )
    with occupy_workers(session):
        jobs = [session.run_graph_async("g", {"a": f32(i), "b": f32(1, 2)}) for i in range(3)]
    assert [job.result(TIMEOUT_SECONDS)["y"].tolist() for job in jobs] == [[1, 2], [2, 3], [3, 4]]


def test_an_input_over_the_byte_limit_is_refused_before_it_is_copied(session):
    session.add_graph("g", DOUBLE)
    with pytest.raises(engine.QueueFullError, match="'x'"):
        session.run_graph_async("g", {"x": np.broadcast_to(np.float64(1), (2**40,))})


@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize("wrap", [np.asarray, ArrayLike, memoryview])
def test_inputs_are_captured_at_submission(session, size, wrap):
    session.add_graph("g", DOUBLE)
    buffer = np.ones(size, np.float32)
    with occupy_workers(session):
        job = session.run_graph_async("g", {"x": wrap(buffer)})
        buffer[:] = 7
    assert (job.result(TIMEOUT_SECONDS)["y"] == 2).all()


@pytest.mark.parametrize("width", [2, 200, 1100])
def test_a_result_shares_nothing(session, width):
    """Not with the input, the weights or a later result, at each size that is handed out apart."""
    proto = layers(width)
    proto.graph.output.extend([proto.graph.input[0]])
    proto.graph.output.add(name="w0")
    session.add_graph("g", proto)
    x = np.ones((width, width), np.float32)
    first = session.run_graph("g", {"x": x}, copy=False)
    expected = {name: value.copy() for name, value in first.items()}
    for value in first.values():
        value[...] = -1
    second = session.run_graph("g", {"x": x}, copy=False)
    assert (x == 1).all()
    for name, value in first.items():
        np.testing.assert_allclose(second[name], expected[name], rtol=1e-5)
        assert (value == -1).all()
