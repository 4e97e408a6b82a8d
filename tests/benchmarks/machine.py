"""The hardware and software on which a benchmark runs."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

CORE_COUNT = os.process_cpu_count()

_PACKAGES = ("onnxruntime", "numpy", "anyio", "trio", "uvloop", "openvino", "batched")
_VECTOR_EXTENSIONS = {"AVX-512": "avx512f", "AVX2": "avx2"}


def describe_cpu() -> str:
    """Return the CPU's name, core count and vector extensions, which select the kernels."""
    flags = _read_cpuinfo("flags").split()
    extensions = ", ".join(
        f"{name}: {('yes' if flag in flags else 'no') if flags else 'unknown'}"
        for name, flag in _VECTOR_EXTENSIONS.items()
    )
    cpu_name = _read_cpuinfo("model name") or platform.machine()
    return f"CPU: {cpu_name}, {CORE_COUNT} cores, {extensions}"


def describe_machine() -> dict:
    versions = {package.name.lower(): package.version for package in metadata.distributions()}
    return {
        "platform": platform.platform(),
        "cpu": describe_cpu(),
        "load_average": os.getloadavg() if hasattr(os, "getloadavg") else None,
        "python": platform.python_version(),
        "packages": {name: versions.get(name) for name in _PACKAGES},
    }


def _read_cpuinfo(field: str) -> str:
    path = Path("/proc/cpuinfo")
    match = path.exists() and re.search(rf"^{field}\s*: (.*)", path.read_text(), re.MULTILINE)
    return match[1] if match else ""
