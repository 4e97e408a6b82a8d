"""The allowlist: for each operator and element type, when its CPU kernel is invariant.

A kernel is batch-invariant if a row's bits do not depend on the other rows of the run, and
thread-invariant if they do not depend on the session's thread count. An operator or type with no
entry is neither.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from onnx import TensorProto

from engine.analysis.kernels.call import KernelCall
from engine.analysis.kernels.probe import Probe

ANY_TYPE = range(len(TensorProto.DataType.keys()))
FLOAT32 = (TensorProto.FLOAT,)
FLOAT64 = (TensorProto.DOUBLE,)
FLOATS = FLOAT32 + FLOAT64
INTEGERS = tuple(value for name, value in TensorProto.DataType.items() if "INT" in name)


def allow_any_batch(call: KernelCall) -> None:
    """The batch condition of a kernel that is batch-invariant for every shape."""


def refuse_batch(call: KernelCall) -> None:
    call.reject("has a kernel that is not batch-invariant")


def allow_any_thread_count(call: KernelCall) -> float:
    return math.inf


def allow_one_thread(call: KernelCall) -> float:
    return 1


@dataclass(frozen=True, slots=True)
class Kernel:
    check_batch: Callable[[KernelCall], None] = allow_any_batch
    """Raises ``UnprovenError`` unless the call is batch-invariant."""
    get_thread_limit: Callable[[KernelCall], float] = allow_any_thread_count
    """The largest thread count up to which the call gives the bits of one thread."""
    list_probes: Callable[[KernelCall], Sequence[Probe]] = lambda call: ()
    """What must hold on this machine, if the kernel depends on the CPU or on the build."""


ALLOWLIST: dict[tuple[str, int], Kernel] = {}
"""By operator, and by the element type of its first operand."""


def register_kernel(
    ops: str, element_types: Collection[int], kernel: Kernel, *, domain: str = ""
) -> None:
    for op in ops.split():
        for element_type in element_types:
            ALLOWLIST[f"{domain}.{op}" if domain else op, element_type] = kernel


def find_kernel(call: KernelCall, op: str | None = None) -> Kernel:
    """The entry for the call, or for ``op`` if the call has that operator fused into it."""
    element_type = next(iter(call.element_types), TensorProto.UNDEFINED)
    kernel = ALLOWLIST.get((op or call.step.node.op, element_type))
    if kernel is None:
        type_name = TensorProto.DataType.Name(element_type).lower()
        call.step.refuse(f"has no {type_name} kernel that is known to be invariant")
    return kernel
