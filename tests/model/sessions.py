"""Opens optimized graphs and their edited copies, and compares them with plain onnxruntime."""

from pathlib import Path

import onnx
import onnxruntime as ort

from engine.analysis.selective import SelectivePlan, plan_selective_batching
from engine.model.selective import build_variant, get_clone_name
from tests.analysis.differential import get_bits


def make_session_options(thread_count=1):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


class OptimizedModel:
    """`reference` runs the original; `proto` is its optimized graph, with prepacked weights."""

    def __init__(self, source, directory):
        self.directory = directory
        source = source if isinstance(source, Path) else source.SerializeToString()
        options = make_session_options()
        options.optimized_model_filepath = str(Path(directory, "optimized.onnx"))
        for key, value in {
            "session.optimized_model_external_initializers_file_name": "weights.bin",
            "session.save_external_prepacked_constant_initializers": "1",
        }.items():
            options.add_session_config_entry(key, value)
        ort.InferenceSession(source, options)
        self.proto = onnx.load(options.optimized_model_filepath, load_external_data=False)
        self.reference = ort.InferenceSession(source, make_session_options())

    def open_session(self, proto, enable_mem_reuse=True):
        options = make_session_options()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_reuse = enable_mem_reuse
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(self.directory))
        return ort.InferenceSession(proto.SerializeToString(), options)

    def make_plan(self):
        plan = plan_selective_batching(self.proto, {})
        assert isinstance(plan, SelectivePlan), plan
        return plan

    def open_variant(self, plan, job_count):
        return self.open_session(build_variant(self.proto, plan, job_count), enable_mem_reuse=False)

    def run_variant(self, session, feeds):
        """Return each job's outputs, in the order of the original's."""
        names = [output.name for output in self.reference.get_outputs()]
        job_names = [[get_clone_name(name, index) for name in names] for index in range(len(feeds))]
        feed = {get_clone_name(n, i): v for i, job in enumerate(feeds) for n, v in job.items()}
        results = iter(session.run([name for names in job_names for name in names], feed))
        return [[next(results) for _ in names] for _ in feeds]

    def assert_variant_is_exact(self, session, feeds):
        for feed, actual in zip(feeds, self.run_variant(session, feeds), strict=True):
            assert_bit_equal(actual, self.reference.run(None, feed))


def assert_bit_equal(actual, expected):
    is_equal = list(map(get_bits, actual)) == list(map(get_bits, expected))
    assert is_equal, f"got {actual}, expected {expected}"
