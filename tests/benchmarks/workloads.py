"""The workloads: each model, its jobs, and single-threaded onnxruntime's outputs for them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import onnxruntime

from tests import zoo
from tests.benchmarks.collation import Collator, Feed


class ResultMismatchError(Exception):
    """A runner's result differs from single-threaded onnxruntime's."""


@dataclass(frozen=True)
class RecurrentState:
    """The state that a stream passes from step to step. It is the model's last output."""

    input_name: str
    output_name: str
    initial: np.ndarray
    step_count: int  # A caller opens a new stream after this many consecutive jobs.


@dataclass
class Workload:
    model: Path
    jobs: list[Feed]
    collator: Collator | None = field(default_factory=Collator)  # None: baselines do not batch.
    # The engine's options, as plain data, because each checkout has its own option classes.
    batching: bool = True
    pad: dict[str, int] | None = None
    tolerance: float | None = None
    job_options: dict = field(default_factory=dict)
    recurrent_state: RecurrentState | None = None
    _sessions: dict = field(default_factory=dict)

    @property
    def is_exact(self) -> bool:
        """Whether the engine guarantees bit-exact results with these options."""
        return not self.pad and not self.tolerance

    def get_session(self, thread_count: int) -> onnxruntime.InferenceSession:
        """Return the baselines' shared, warmed-up session with `thread_count` intra-op threads."""
        if thread_count not in self._sessions:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = thread_count
            session = onnxruntime.InferenceSession(self.model, options, ["CPUExecutionProvider"])
            session.run(None, self.complete_feeds[0])
            self._sessions[thread_count] = session
        return self._sessions[thread_count]

    @cached_property
    def complete_feeds(self) -> list[Feed]:
        """The jobs with every input of the model, including the initial recurrent state."""
        if not (state := self.recurrent_state):
            return self.jobs
        return [{**job, state.input_name: state.initial} for job in self.jobs]

    @cached_property
    def expected_outputs(self) -> list[list]:
        """Each job's outputs when run alone on one thread, without the recurrent state."""
        session, recurrent_state = self.get_session(1), self.recurrent_state
        # Some reductions depend on an input's alignment. The reference is a newly allocated array.
        feeds = ({name: array.copy() for name, array in job.items()} for job in self.jobs)
        if not recurrent_state:
            return [session.run(None, feed) for feed in feeds]
        expected = []
        for index, feed in enumerate(feeds):
            if index % recurrent_state.step_count == 0:
                state = recurrent_state.initial
            *outputs, state = session.run(None, {**feed, recurrent_state.input_name: state})
            expected.append(outputs)
        return expected

    def check_results(self, results: dict[int, object], *, exact: bool) -> None:
        """Compare `results`, dicts or sequences by job index, with `expected_outputs`."""
        names = [output.name for output in self.get_session(1).get_outputs()]
        is_match = _is_bit_identical if exact else _is_close
        for job_index, result in results.items():
            for output_index, expected in enumerate(self.expected_outputs[job_index]):
                name = names[output_index]
                actual = _convert_output(result[name if isinstance(result, dict) else output_index])
                expected = _convert_output(expected)
                if actual.shape != expected.shape or not is_match(actual, expected):
                    raise ResultMismatchError(
                        f"{self.model.name}: output {name!r} of job {job_index} does not match "
                        f"single-threaded onnxruntime {'bit for bit' if exact else 'approximately'}"
                    )


def _is_bit_identical(actual: np.ndarray, expected: np.ndarray) -> bool:
    return actual.dtype == expected.dtype and actual.tobytes() == expected.tobytes()


def _is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    return np.abs(actual - expected).max() <= 1e-5 + 1e-3 * np.abs(expected).max()


def _convert_output(output: np.ndarray | list[dict]) -> np.ndarray:
    if isinstance(output, list):
        return np.array([[row[label] for label in sorted(row)] for row in output])
    return output


def _generate_jobs(name: str, job_count: int, *shape: int) -> list[Feed]:
    rng = np.random.default_rng(0)
    return [{name: rng.standard_normal((1, *shape), np.float32)} for _ in range(job_count)]


def _load_single_rows(model: Path, **options) -> Workload:
    return Workload(model, _generate_jobs("x", 512, 32), **options)


def _load_silero(is_streamed: bool, **options) -> Workload:
    jobs = [{"input": frame, "sr": np.array(16_000)} for frame in zoo.silero_frames()[:400]]
    collator = Collator(input_batch_axes={"state": 1, "sr": None}, output_batch_axes={1: 1})
    state = np.zeros((2, 1, 128), np.float32)
    if not is_streamed:
        return Workload(zoo.silero(), [{**job, "state": state} for job in jobs], collator)
    recurrent_state = RecurrentState("state", "stateN", state, step_count=100)
    return Workload(zoo.silero(), jobs, collator, recurrent_state=recurrent_state, **options)


def _load_magika() -> Workload:
    text = np.frombuffer(" ".join(zoo.sentences()).encode(), np.uint8).astype(np.int32)
    return Workload(zoo.magika(), [{"bytes": row[None]} for row in text[: 2**16].reshape(-1, 2048)])


def _load_minilm(is_padded: bool = True) -> Workload:
    jobs = [zoo.minilm_inputs(text) for text in zoo.sentences()[:256]]
    if not is_padded:
        return Workload(zoo.minilm(), jobs, collator=None)
    return Workload(zoo.minilm(), jobs, Collator(pads=True), pad=dict.fromkeys(jobs[0], 0))


def _load_dense_cnn(batch_size: int | str, **options) -> Workload:
    return Workload(zoo.build_dense_cnn(batch_size), _generate_jobs("x", 128, 3, 32, 32), **options)


def _load_bert(model: Path) -> Workload:
    names = "input_ids", "attention_mask"  # Its vocabulary is MiniLM's.
    jobs = [{name: job[name] for name in names} for job in _load_minilm().jobs[:64]]
    return Workload(model, jobs, Collator(pads=True), pad=dict.fromkeys(names, 0))


def _load_images(model: Path, job_count: int) -> Workload:
    return Workload(model, _generate_jobs("pixel_values", job_count, 3, 224, 224))


def _load_basic_pitch() -> Workload:
    audio = zoo.speech()[16_000:]
    clips = [audio[start : start + 43_844] for start in range(0, 128_000, 16_000)]
    jobs = [{"serving_default_input_2:0": clip[None, :, None]} for clip in clips]
    return Workload(zoo.basic_pitch(), jobs)


def _load_piper() -> Workload:
    words = ["north", "south", "river", "stone", "bread", "plant", "smile", "dream"]
    # A batched run does not report where each job's audio ends.
    return Workload(zoo.piper(), [zoo.piper_inputs(word) for word in words], collator=None)


def _load_tables(model: Path, row_count: int) -> Workload:
    rng = np.random.default_rng(0)
    return Workload(
        model, [{"x": rng.standard_normal((row_count, 32), np.float32)} for _ in range(4)], None
    )


def _load_documents() -> Workload:
    ids = np.concatenate([job["input_ids"][0] for job in _load_minilm().jobs])[:4096].reshape(
        2, 16, 128
    )
    ones = np.ones_like(ids[0])
    jobs = [{"input_ids": x, "attention_mask": ones, "token_type_ids": 0 * ones} for x in ids]
    return Workload(zoo.minilm(), jobs, collator=None)


def _load_large_inputs(**options) -> Workload:
    """Each job's input is 25 MB."""
    return Workload(zoo.channel_means(), _generate_jobs("x", 4, 3, 1080, 1920), **options)


@dataclass(frozen=True)
class WorkloadSpec:
    """A workload's loader, and the properties that the matrix needs before loading."""

    load: Callable[[], Workload]
    max_caller_count: int = 256  # At most about half a second of queued work.
    is_compute_bound: bool = False  # A job takes milliseconds, far more than the interface.
    is_streamed: bool = False


MODELS = {
    "tiny_mlp": WorkloadSpec(lambda: _load_single_rows(zoo.tiny_mlp())),
    "tiny_mlp_unbatched": WorkloadSpec(
        lambda: _load_single_rows(zoo.tiny_mlp(), collator=None, batching=False)
    ),
    "wide_mlp": WorkloadSpec(lambda: _load_single_rows(zoo.wide_mlp())),
    "forest": WorkloadSpec(lambda: _load_single_rows(zoo.forest())),
    "silero": WorkloadSpec(lambda: _load_silero(is_streamed=False)),
    "silero_streams": WorkloadSpec(lambda: _load_silero(is_streamed=True), is_streamed=True),
    "silero_streams_tolerance": WorkloadSpec(
        lambda: _load_silero(is_streamed=True, tolerance=1e-4), is_streamed=True
    ),
    "magika": WorkloadSpec(_load_magika, max_caller_count=64, is_compute_bound=True),
    "minilm": WorkloadSpec(_load_minilm, max_caller_count=128, is_compute_bound=True),
    "minilm_unpadded": WorkloadSpec(
        lambda: _load_minilm(is_padded=False), max_caller_count=128, is_compute_bound=True
    ),
    "minilm_int8": WorkloadSpec(
        lambda: Workload(zoo.minilm_int8(), _load_minilm().jobs, collator=None),
        max_caller_count=128,
        is_compute_bound=True,
    ),
    "dense_cnn_fixed": WorkloadSpec(
        lambda: _load_dense_cnn(1, collator=None), max_caller_count=64, is_compute_bound=True
    ),
    "dense_cnn_dynamic": WorkloadSpec(
        lambda: _load_dense_cnn("batch"), max_caller_count=64, is_compute_bound=True
    ),
    "resnet18": WorkloadSpec(
        lambda: _load_images(zoo.resnet18(), 8), max_caller_count=16, is_compute_bound=True
    ),
    "basic_pitch": WorkloadSpec(_load_basic_pitch, max_caller_count=16, is_compute_bound=True),
    "piper": WorkloadSpec(_load_piper, max_caller_count=16, is_compute_bound=True),
    "dinov2": WorkloadSpec(
        lambda: _load_images(zoo.dinov2(), 4), max_caller_count=16, is_compute_bound=True
    ),
    "whisper_encoder": WorkloadSpec(
        lambda: Workload(zoo.whisper_encoder(), _generate_jobs("input_features", 2, 80, 3000)),
        max_caller_count=4,
        is_compute_bound=True,
    ),
    "resnet50": WorkloadSpec(
        lambda: _load_images(zoo.resnet50(), 4), max_caller_count=8, is_compute_bound=True
    ),
    "distilbert": WorkloadSpec(
        lambda: _load_bert(zoo.distilbert()), max_caller_count=32, is_compute_bound=True
    ),
    "bert_base": WorkloadSpec(
        lambda: _load_bert(zoo.bert_base()), max_caller_count=16, is_compute_bound=True
    ),
    "vit_base": WorkloadSpec(
        lambda: _load_images(zoo.vit_base(), 2), max_caller_count=4, is_compute_bound=True
    ),
    "minilm_documents": WorkloadSpec(_load_documents, max_caller_count=4, is_compute_bound=True),
    "wide_mlp_table": WorkloadSpec(
        lambda: _load_tables(zoo.wide_mlp(), 5_000), max_caller_count=4, is_compute_bound=True
    ),
    "tiny_mlp_table": WorkloadSpec(
        lambda: _load_tables(zoo.tiny_mlp(), 200_000), max_caller_count=8, is_compute_bound=True
    ),
    "large_input": WorkloadSpec(_load_large_inputs, max_caller_count=16, is_compute_bound=True),
    "large_input_no_copy": WorkloadSpec(
        lambda: _load_large_inputs(job_options={"copy": False}),
        max_caller_count=16,
        is_compute_bound=True,
    ),
}
