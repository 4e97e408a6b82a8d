"""CPU and memory limits, read from a fake root directory."""

import math
import os

import pytest

from engine.runtime import limits

V1 = "sys/fs/cgroup/cpu/cpu.cfs_"
V2 = "sys/fs/cgroup/memory."
MEMINFO = {"proc/meminfo": "MemFree:  1 kB\nMemAvailable:    2 kB"}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        ({"sys/fs/cgroup/cpu.max": "200000 100000"}, 2),
        ({"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"sys/fs/cgroup/cpu.max": "9900000 100000"}, 64),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "300000 100000"}, 3),
        ({"proc/self/cgroup": "2:cpu,cpuacct:/a", V1 + "quota_us": "2", V1 + "period_us": "1"}, 2),
        ({"proc/self/cgroup": "2:cpu:/", V1 + "quota_us": "-1", V1 + "period_us": "1"}, 64),
    ],
)
def test_the_quota_on_a_64_core_host(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    assert limits.get_available_cores(write_files(tmp_path, files)) == cores


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, math.inf),
        (MEMINFO, 2048),
        ({"proc/meminfo": "MemAvailable:   0 kB"}, 0),
        ({**MEMINFO, V2 + "max": "max", V2 + "high": "1000", V2 + "current": "900"}, 100),
        ({V2 + "high": "1000", V2 + "current": "1100"}, 0),
        ({"proc/self/limits": "Max address space   unlimited   9000   bytes"}, math.inf),
        (
            {
                "proc/self/limits": "Max address space   5000   unlimited   bytes",
                "proc/self/status": "VmSize:\t   4 kB",
            },
            904,
        ),
        ({**MEMINFO, V2 + "max": "max", V2 + "current": "900"}, 2048),
        ({**MEMINFO, V2 + "max": "9000", V2 + "current": "900"}, 2048),
        ({**MEMINFO, V2 + "max": "1000", V2 + "current": "900"}, 100),
        ({V2 + "max": "1000", V2 + "current": "900", V2 + "stat": "anon 1\ninactive_file 7"}, 107),
        (
            {
                "proc/self/cgroup": "4:memory:/a/b",
                "sys/fs/cgroup/memory/a/memory.limit_in_bytes": "1000",
                "sys/fs/cgroup/memory/a/memory.usage_in_bytes": "900",
                "sys/fs/cgroup/memory/a/memory.stat": "inactive_file 1\ntotal_inactive_file 7",
            },
            107,
        ),
    ],
)
def test_the_memory_that_is_left(tmp_path, files, expected):
    assert limits.get_available_memory(write_files(tmp_path, files)) == expected


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root
