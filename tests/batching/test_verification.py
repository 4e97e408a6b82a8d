"""``assume_independent`` and ``pad`` are the user's assertions, which solo runs verify."""

import numpy as np
import onnxruntime as ort
import pytest

import engine
from tests.batching.support import (
    assert_batches,
    assert_solo_results,
    count_batched_runs,
    get_batch_sizes,
    run_queued,
    submit_queued,
)
from tests.support import DOUBLE, TIMEOUT_SECONDS, f32, occupy_workers, parse_model, wait_until

pytestmark = pytest.mark.usefixtures("greedy_policy", "inline_proofs")

ASSUME = engine.Batching(assume_independent=True)
PAD = engine.Batching(pad={"x": 0})
rng = np.random.default_rng(0)

SHARE_OF_MAX = parse_model("""g (float[N] x) => (float[N] y) <float one = {1}> {
    top = ReduceMax(x)  scale = Add(top, one)  y = Div(x, scale) }""")


def make_series_model(body, output="float[batch, 1] y"):
    constants = "<int64[1] time = {1}, int64[1] third = {2}, float one = {1}>"
    return parse_model(f"g (float[batch, T] x) => ({output}) {constants} {{ {body} }}")


MEAN = make_series_model("y = ReduceMean(x, time)")
SUM = make_series_model("y = ReduceSum(x, time)")


def make_series(*lengths, fill=None):
    return [
        {"x": (rng.uniform(1, 2, (1, n)) if fill is None else np.full((1, n), fill)).astype("f")}
        for n in lengths
    ]


def test_an_ort_file_is_batched_with_assume_independent(one_worker, tmp_path):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.optimized_model_filepath = path = str(tmp_path / "double.ort")
    ort.InferenceSession(DOUBLE.SerializeToString(), options, providers=["CPUExecutionProvider"])
    one_worker.add_graph("unread", path)
    assert not one_worker.describe("unread").batching.enabled
    one_worker.add_graph("g", path, batching=ASSUME)
    assert_batches(one_worker, DOUBLE, [{"x": f32(*range(i, 9))} for i in range(9)])
    assert "assumed" in one_worker.describe("g").batching.reason


def test_assume_independent_also_covers_shapes_that_the_proof_refuses(one_worker):
    source = parse_model("""g (float[N] x, bool flag) => (float[N] y) { y = If(flag) <
        then_branch = a () => (float[N] p) { p = Neg(x) },
        else_branch = b () => (float[N] q) <int64[1] all = {-1}> {
            top = ReduceMax(x)  q = Min(x, top) }> }""")
    feeds = [{"x": f32(i), "flag": np.array(False)} for i in range(9)]
    one_worker.add_graph("g", source, batching=ASSUME)
    assert_batches(one_worker, source, feeds)


@pytest.mark.parametrize(
    "initial_inputs",
    [
        [],
        [f32(0)] * 50,
        [f32(3)] * 50,
        [f32(0), f32(0, 0)] * 25,
        list(rng.random((50, 1), "f") / 1e7),
    ],
    ids=["none", "zeros", "identical", "uneven zeros", "near zero"],
)
def test_a_false_assumption_of_independence_is_caught(one_worker, caplog, initial_inputs):
    one_worker.add_graph("g", SHARE_OF_MAX, batching=ASSUME)
    assert_solo_results(one_worker, SHARE_OF_MAX, [{"x": x} for x in initial_inputs], rounds=2)
    assert_solo_results(one_worker, SHARE_OF_MAX, [{"x": f32(i)} for i in range(40)], rounds=2)
    batching = one_worker.describe("g").batching
    assert not batching.enabled
    assert "'y' differed" in batching.reason
    wait_until(lambda: "merging stopped" in caplog.text)


def test_identical_jobs_get_results_of_their_own(one_worker):
    one_worker.add_graph("g", SHARE_OF_MAX, batching=ASSUME)
    results = run_queued(one_worker, [{"x": f32(3)}] * 3)
    results[0]["y"][:] = -1
    assert [result["y"][0] for result in results] == [-1, 0.75, 0.75]


@pytest.mark.parametrize("output", ["y = ReduceSum(x)", "y = ReduceSum<keepdims = 0>(x)"])
def test_an_output_that_cannot_be_split_stops_batching(one_worker, output):
    rank = "" if "keepdims" in output else "[1]"
    source = parse_model(f"g (float[N] x) => (float{rank} y) {{ {output} }}")
    one_worker.add_graph("g", source, batching=ASSUME)
    assert_solo_results(one_worker, source, [{"x": f32(i)} for i in range(4)])
    assert not one_worker.describe("g").batching.enabled


def test_an_assumption_that_fails_later_is_caught_by_a_spot_check(one_worker):
    one_worker.add_graph(
        "g",
        SHARE_OF_MAX,
        batching=engine.Batching(assume_independent=True, max_batch_size=4),
    )
    assert_batches(one_worker, SHARE_OF_MAX, [{"x": f32(i / 10, 1)} for i in range(8)])
    run_queued(one_worker, [{"x": f32(1, 1000 - i)} for i in range(140)])
    assert not one_worker.describe("g").batching.enabled


def test_lengths_never_mix_unless_asked(one_worker):
    one_worker.add_graph("g", MEAN)
    assert [r["y"].item() for r in run_queued(one_worker, make_series(2, 4, fill=1))] == [1, 1]
    assert get_batch_sizes(one_worker) == {1: 2}


@pytest.mark.parametrize(
    "source",
    [
        SUM,
        make_series_model("y = Add(x, one)", "float[batch, T] y"),
        make_series_model("y = Transpose(x)", "float[T, batch] y"),
        make_series_model(
            "a = Unsqueeze(x, time) b = Unsqueeze(x, third) y = Mul(a, b)", "float[?,?,?] y"
        ),
    ],
    ids=["no time", "time", "transposed", "time twice"],
)
def test_padded_outputs_are_cropped(one_worker, source):
    one_worker.add_graph("g", source, batching=PAD)
    feeds = [*make_series(*[110, 111, 113, 115] * 3), {"x": np.ones((3, 112), np.float32)}]
    assert_solo_results(one_worker, source, feeds, 1e-5, rounds=6)
    assert get_batch_sizes(one_worker) == {13: 6}
    assert one_worker.describe("g").batching.padding
    assert all(result["y"].base is None for result in run_queued(one_worker, feeds))


def test_two_inputs_are_padded_separately(one_worker):
    source = parse_model("""g (float[batch, A] a, float[batch, B] b)
        => (float[batch, A] p, float[batch, B] q) { p = Neg(a)  q = Neg(b) }""")
    one_worker.add_graph("g", source, batching=engine.Batching(pad={"a": 0, "b": 0}))
    for pairs in [(110, 110), (113, 113)] * 20, [(110, 113), (113, 111), (112, 110)] * 5:
        feeds = [{"a": make_series(a)[0]["x"], "b": make_series(b)[0]["x"]} for a, b in pairs]
        assert_solo_results(one_worker, source, feeds, rounds=3)
    assert one_worker.describe("g").batching.padding
    assert set(get_batch_sizes(one_worker)) == {15, 40}


def test_jobs_are_grouped_by_length(one_worker):
    one_worker.add_graph("g", SUM, batching=PAD)
    assert_solo_results(one_worker, SUM, make_series(110, 1000, 111, 1001, 5000))
    assert get_batch_sizes(one_worker) == {1: 1, 2: 2}


def test_padding_never_halves_a_mean(one_worker):
    one_worker.add_graph("g", MEAN, batching=PAD)
    assert [r["y"].item() for r in run_queued(one_worker, make_series(2, 4, fill=1))] == [1, 1]


@pytest.mark.parametrize(
    "initial_inputs",
    [
        [],
        make_series(*[110, 115] * 40, fill=0),
        make_series(*[110, 115] * 40, fill=1e-6),
        [{"x": np.resize(f32(1, -1), (1, n))} for n in [110, 114] * 40],
        make_series(*[110, 110] * 40),
    ],
    ids=["none", "zeros", "near zero", "zero mean", "equal lengths"],
)
def test_padding_stops_where_it_changes_results(one_worker, caplog, initial_inputs):
    one_worker.add_graph("g", MEAN, batching=PAD)
    assert_solo_results(one_worker, MEAN, initial_inputs, 1e-5)
    assert_solo_results(one_worker, MEAN, make_series(*[110, 115] * 10), 1e-5)
    batching = one_worker.describe("g").batching
    assert (batching.enabled, batching.padding) == (True, False)
    assert "padding stopped" in batching.reason
    wait_until(lambda: "padding stopped" in caplog.text and "'y' differed" in caplog.text)
    before = count_batched_runs(one_worker)
    assert_solo_results(one_worker, MEAN, make_series(110, 115, 110, 115), 1e-5)
    assert count_batched_runs(one_worker) == before + 2


def test_verifying_small_padding_does_not_cover_large_padding(one_worker):
    one_worker.add_graph("g", MEAN, batching=PAD)
    assert_solo_results(one_worker, MEAN, make_series(*[20_000, 20_001] * 40), tolerance=2e-4)
    assert one_worker.describe("g").batching.padding
    assert_solo_results(one_worker, MEAN, make_series(20_000, 20_100))
    assert not one_worker.describe("g").batching.padding


def test_an_output_of_strided_length_is_never_cropped_wrongly(one_worker):
    source = parse_model("""g (float[batch, 1, T] x) => (float[batch, 1, ?] y) {
        y = MaxPool<kernel_shape = [4], strides = [4]>(x) }""")
    one_worker.add_graph("g", source, batching=PAD)
    for lengths in [110, 113] * 40, [112, 115]:
        assert_solo_results(
            one_worker, source, [{"x": f["x"][None]} for f in make_series(*lengths)]
        )
    assert not one_worker.describe("g").batching.padding


@pytest.mark.parametrize("warm", [False, True])
def test_a_job_that_fails_alone_fails_when_padded(one_worker, warm):
    source = parse_model("""g (float[batch, T] x) => (float[batch, 1] y) <int64[1] at = {110}> {
        y = Gather<axis = 1>(x, at) }""")
    one_worker.add_graph("g", source, batching=PAD)
    if warm:
        assert_batches(one_worker, source, make_series(*[111, 115] * 20))
    feeds = make_series(115, 110, 112)
    jobs = submit_queued(one_worker, feeds)
    assert isinstance(jobs[1].exception(TIMEOUT_SECONDS), engine.ExecutionError)
    assert all(jobs[i].result(TIMEOUT_SECONDS)["y"] == feeds[i]["x"][0, 110] for i in (0, 2))
    assert "fails alone" in one_worker.describe("g").batching.reason


def test_a_padding_value_that_breaks_the_run_fails_no_job(one_worker):
    source = parse_model("""g (int64[batch, T] x) => (float[batch, T] y) <float[2] table = {5, 6}> {
        y = Gather(table, x) }""")
    one_worker.add_graph("g", source, batching=engine.Batching(pad={"x": 99}))
    assert_solo_results(
        one_worker, source, [{"x": np.ones((1, n), np.int64)} for n in (110, 111, 112)]
    )
    assert not one_worker.describe("g").batching.padding


@pytest.mark.parametrize(("pad", "quoted_name"), [({"z": 0}, "'z'"), ({"x": "text"}, "'x'")])
def test_a_bad_pad_is_refused(session, pad, quoted_name):
    with pytest.raises(engine.InvalidArgumentError, match=quoted_name):
        session.add_graph("g", SUM, batching=engine.Batching(pad=pad))


def test_padding_does_not_batch_across_other_sizes_or_priorities(one_worker):
    source = parse_model("""g (float[N, T] x, float[N, K] z) => (float[N, 1] y, float[N, K] w)
        <int64[1] time = {1}> { y = ReduceSum(x, time)  w = Neg(z) }""")
    one_worker.add_graph("g", source, batching=PAD)
    with occupy_workers(one_worker):
        jobs = [
            one_worker.run_graph_async("g", feed | {"z": np.ones((1, k), "f")}, priority=priority)
            for feed, k, priority in zip(
                make_series(110, 111, 112, 0), [2, 3, 2, 2], [0, 0, 1, 0], strict=True
            )
        ]
    assert [job.result(TIMEOUT_SECONDS)["w"].size for job in jobs] == [2, 3, 2, 2]
    assert get_batch_sizes(one_worker) == {1: 4}
