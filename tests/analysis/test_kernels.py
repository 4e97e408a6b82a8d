"""Wherever the allowlist accepts a generated model, batches and threads change no bit.

For a longer search, set `KERNEL_SEED_COUNT`.
"""

import math
import os
from collections import defaultdict

import numpy as np
import onnx
import pytest

from engine.analysis.kernels import find_thread_limit, registry
from tests.analysis.differential import Comparison
from tests.analysis.kernel_cases import CASES, Case
from tests.analysis.rows.generator import GraphGenerator

SEED_COUNT = int(os.environ.get("KERNEL_SEED_COUNT", "8"))
TESTED_DTYPES = np.float32, np.float64, np.int8, np.uint8, np.int32, np.int64
ELEMENTS_FOR_THREADS = 150_000

ALLOWED_TYPES = defaultdict(set)
for allowed_op, allowed_type in registry.ALLOWLIST:
    ALLOWED_TYPES[allowed_op].add(allowed_type)


def load_comparison(model, seed):
    try:
        return Comparison(model, seed)
    except Exception:  # onnxruntime has no kernel for this type
        return None


def test_every_kernel_that_computes_has_a_case():
    """Operators on any type only move data, and the blocked layout's come from `Conv`'s case."""
    computing_ops = {
        op
        for op, element_types in ALLOWED_TYPES.items()
        if len(element_types) < len(registry.ANY_TYPE) and ".nchwc." not in op
    }
    assert computing_ops - set(CASES) == set()


@pytest.mark.parametrize("op", sorted(CASES))
def test_allowed_kernel_is_invariant(op):
    accepted_count = 0
    for dtype in TESTED_DTYPES:
        if onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)) not in ALLOWED_TYPES[op]:
            continue
        for seed in range(SEED_COUNT if dtype is np.float32 else SEED_COUNT // 4):
            CASES[op](case := Case(op, dtype, seed))
            if (comparison := load_comparison(case.make_model(), seed)) is None:
                continue
            row_size = sum(value.size for value in comparison.draw_feed(1).values())
            many_rows = math.ceil(ELEMENTS_FOR_THREADS / max(row_size, 30)) | 1
            try:
                is_batched = comparison.check_batches()
                thread_limit = comparison.check_threads([1, 1, 2, 3, many_rows])
            except AssertionError as error:
                graph = case.make_model().graph
                del graph.initializer[:]
                raise AssertionError(
                    f"seed {seed}: {error}\n{onnx.printer.to_text(graph)}"
                ) from None
            accepted_count += is_batched or thread_limit > 1
    assert accepted_count


@pytest.mark.parametrize("accuracy_level", [0, 4])
def test_n_bit_thread_limit_covers_a_last_tile_of_one_row(accuracy_level):
    case = Case("com.microsoft.MatMulNBits", np.float32, 0)
    operands = case.add_weights(960, 18, 16, dtype=np.uint8), case.add_weights(960 * 18)
    attributes = {"K": 576, "N": 960, "block_size": 32, "accuracy_level": accuracy_level}
    case.add_node(case.add_input("batch", 576), *operands, **attributes)
    comparison = Comparison(case.make_model(), 0)
    comparison.check_threads([129, 257] * 4)
    assert find_thread_limit(comparison.optimized, 2, {}, {"x0": (1, 576)}).thread_count == 2


@pytest.mark.parametrize("first_seed", [0, 1_000_000])
def test_accepted_random_graph_is_invariant(first_seed):
    """Whole graphs also cover the optimizer's fusions, and the operators that move data."""
    seeds, batched_count = range(first_seed, first_seed + 40 * SEED_COUNT), 0
    for seed in seeds:
        generator = GraphGenerator(seed)
        if (comparison := load_comparison(generator.generate_model(), seed)) is None:
            continue
        comparison.dynamic_size = generator.dynamic_size
        try:
            batched_count += comparison.check_batches()
            comparison.check_threads([generator.row_count])
        except AssertionError as error:
            graph_text = onnx.printer.to_text(comparison.model.graph)
            raise AssertionError(f"seed {seed}: {error}\n{graph_text}") from None
        except Exception as error:
            assert "onnxruntime" in type(error).__module__  # noqa: PT017 (such inputs fail alone too)
    assert batched_count > len(seeds) / 6
