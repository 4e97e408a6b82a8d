import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from engine.errors import InvalidArgumentError
from engine.events.tensorboard import TensorBoardWriter

pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning", "ignore::RuntimeWarning:tensorboard.*"
)


class Tensors(dict):
    def __init__(self, step, **tensors):
        super().__init__(tensors)
        self.step = step


def load_events(logdir):
    return EventAccumulator(str(logdir), size_guidance={"histograms": 0}).Reload()


def read_scalars(logdir, tag):
    return [(event.step, event.value) for event in load_events(logdir).Scalars(tag)]


def test_scalars_and_histograms_are_readable_without_flush(tmp_path):
    writer = TensorBoardWriter(tmp_path / "runs" / "fit")
    for step in range(3):
        writer("fit", Tensors(step, loss=np.float32([[step / 2]]), w=np.arange(100.0) + step))
    assert read_scalars(tmp_path / "runs" / "fit", "fit/loss") == [(0, 0.0), (1, 0.5), (2, 1.0)]
    event = load_events(tmp_path / "runs" / "fit").Histograms("fit/w")[2]
    histogram = event.histogram_value
    assert (event.step, histogram.min, histogram.max, histogram.sum) == (2, 2, 101, 5150)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.array(True), 1),
        (np.array([1.5], ml_dtypes.bfloat16), 1.5),
        (np.array(-3, ml_dtypes.int4), -3),
        (np.array(3 + 4j), 5),
        (np.array(np.nan), np.nan),
        (np.array(1e300), np.inf),
    ],
)
def test_unusual_scalars(tmp_path, value, expected):
    TensorBoardWriter(tmp_path)("g", Tensors(0, x=value))
    np.testing.assert_equal(read_scalars(tmp_path, "g/x"), [(0, expected)])


@pytest.mark.parametrize(
    ("value", "count"),
    [
        (np.array([1, np.nan, 2, np.inf]), 2),
        (np.array([True, False, True]), 3),
        (np.array([1, 2], ml_dtypes.bfloat16), 2),
        (np.zeros(4), 4),
        (np.full(4, 1e30), 4),
        (np.array([1, np.nextafter(1, 2)]), 2),
        (np.array([-1.7e308, 1.7e308]), 2),
    ],
)
def test_unusual_histograms_count_every_finite_value(tmp_path, value, count):
    TensorBoardWriter(tmp_path)("g", Tensors(0, x=value))
    histogram = load_events(tmp_path).Histograms("g/x")[0].histogram_value
    assert histogram.num == sum(histogram.bucket) == count
    assert len(histogram.bucket) == len(histogram.bucket_limit)
    assert histogram.bucket_limit[-1] == histogram.max


def test_strings_become_text_and_unsupported_values_are_skipped(tmp_path):
    skipped = {"empty": np.empty(0), "nan": np.full(2, np.nan), "maps": [{1: 0.5}], "none": None}
    words = np.array(["é", "\ud800"], object)
    TensorBoardWriter(tmp_path)("g", Tensors(0, words=words, loss=np.array(1), **skipped))
    events = load_events(tmp_path)
    tags = events.Tags()
    assert (tags["scalars"], tags["histograms"], tags["tensors"]) == (["g/loss"], [], ["g/words"])
    assert events.Tensors("g/words")[0].tensor_proto.string_val == ["é".encode(), b"\\ud800"]


def test_concurrent_and_successive_writers_keep_every_event(tmp_path):
    for first in 0, 100:
        with TensorBoardWriter(tmp_path) as writer, ThreadPoolExecutor(4) as pool:
            summaries = [Tensors(step, x=np.array(step)) for step in range(first, first + 100)]
            list(pool.map(writer, ["g"] * 100, summaries))
    writer("g", Tensors(200, x=np.array(200)))
    assert sorted(read_scalars(tmp_path, "g/x")) == [(step, step) for step in range(201)]


def test_import_is_lazy_and_exit_needs_no_close(tmp_path):
    script = """
import sys
import numpy as np
from engine.events.tensorboard import TensorBoardWriter
assert "tensorboardX" not in sys.modules
TensorBoardWriter(sys.argv[1])("g", {"x": np.array(2)})
"""
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=root, check=True)
    assert read_scalars(tmp_path, "g/x") == [(0, 2)]


def test_missing_extra_is_named_in_the_error(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX.proto.event_pb2", None)
    with pytest.raises(ImportError, match=r"onnx-engine\[tensorboard\]"):
        TensorBoardWriter(tmp_path)


def test_unwritable_directory_is_rejected(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InvalidArgumentError, match="cannot write TensorBoard events"):
        TensorBoardWriter(tmp_path / "file" / "runs")
