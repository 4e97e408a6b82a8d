"""The CPU and memory limits that the machine and its container set for this process."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

_STACK_BYTES = 8 * 1024 * 1024
_THREAD_HEAP_BYTES = 128 * 1024 * 1024
"""What glibc maps to align the heap of a new thread."""


def get_available_cores(root: Path = Path("/")) -> int:
    """The smaller of the CPU affinity and the container's CPU quota."""
    limits = [os.process_cpu_count() or 1]
    for cgroup, is_v2 in _iterate_cgroups(root, "cpu"):
        files = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        words = [word for name in files for word in _read_text(cgroup / name).split()]
        if len(words) == 2 and words[0].isdigit():  # "max" or -1 means no limit
            limits.append(math.ceil(int(words[0]) / int(words[1])))
    return max(1, min(limits))


def get_available_memory(root: Path = Path("/")) -> float:
    """The bytes that can be allocated before Linux throttles, refuses or kills the process.

    ``inf`` on other systems.
    """
    headrooms = [_get_free_address_space(root)]
    if (kilobytes := _read_number(root / "proc/meminfo", "MemAvailable:")) is not None:
        headrooms.append(1024 * kilobytes)
    for cgroup, is_v2 in _iterate_cgroups(root, "memory"):
        usage = _read_text(cgroup / ("memory.current" if is_v2 else "memory.usage_in_bytes"))
        for name in ("memory.max", "memory.high") if is_v2 else ("memory.limit_in_bytes",):
            if (text := _read_text(cgroup / name)).isdigit() and usage.isdigit():
                key = "inactive_file" if is_v2 else "total_inactive_file"
                reclaimable = _read_number(cgroup / "memory.stat", key) or 0
                headrooms.append(int(text) - int(usage) + reclaimable)
    return max(0, min(headrooms))


def check_address_space(nbytes: int, new_thread_count: int, root: Path = Path("/")) -> None:
    """Raise ``MemoryError`` unless a mapping of ``nbytes`` and the threads fit in ``RLIMIT_AS``.

    onnxruntime aborts the process if it cannot start a thread, or allocate inside one.
    """
    if (free_bytes := _get_free_address_space(root)) < math.inf:
        stack_bytes = _read_number(root / "proc/self/limits", "Max stack size") or _STACK_BYTES
        required_bytes = nbytes + new_thread_count * (stack_bytes + _THREAD_HEAP_BYTES)
        if required_bytes > free_bytes:
            raise MemoryError(
                f"a session needs {required_bytes:,} bytes of address space, "
                f"and RLIMIT_AS leaves {max(free_bytes, 0):,}"
            )


def _get_free_address_space(root: Path) -> float:
    if (limit := _read_number(root / "proc/self/limits", "Max address space")) is None:
        return math.inf
    return limit - 1024 * (_read_number(root / "proc/self/status", "VmSize:") or 0)


def _iterate_cgroups(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """The directories of this process's cgroup and its ancestors, and whether each is version 2."""
    mount = root / "sys/fs/cgroup"
    for line in _read_text(root / "proc/self/cgroup").splitlines() or ["0::/"]:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroup, top = Path(name.lstrip("/")), mount / controller if controllers else mount
            yield from ((top / level, not controllers) for level in (cgroup, *cgroup.parents))


def _read_number(path: Path, key: str) -> int | None:
    match = re.search(rf"^{key}[ \t]+(\d+)", _read_text(path), re.MULTILINE)
    return int(match[1]) if match else None


def _read_text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
