"""Every use of Ray's private API: settings of a local cluster that have no public equivalent.

tests/cluster/host_process.py checks the effect of each.
"""

import contextlib
import faulthandler
import os
from collections.abc import Iterator
from typing import Any

import ray
from ray._private import ray_constants, worker

_LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: listen on loopback only
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
}


def init_on_loopback(**arguments: Any) -> None:
    """``ray.init``, after which the host has its own environment and signal handlers again."""
    saved = {name: os.environ.get(name) for name in (*_LOCAL_ENVIRONMENT, "PYTHONBREAKPOINT")}
    had_faulthandler = faulthandler.is_enabled()
    os.environ.update(_LOCAL_ENVIRONMENT)  # for Ray's child processes
    try:
        with (  # this process read the environment when it imported Ray
            _override_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False),
            _override_attribute(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
            # Under `uv run`, Ray would upload the working directory and install a new environment
            # for the workers. Local workers must use `sys.executable`.
            _override_attribute(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        ):
            ray.init(address="local", _node_ip_address="127.0.0.1", **arguments)
    finally:
        if not had_faulthandler:
            faulthandler.disable()
        for name, value in saved.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def suppress_worker_logs() -> contextlib.AbstractContextManager[None]:
    """Even with ``log_to_driver=False``, Ray reports each death of an actor on stdout."""
    return _override_attribute(worker, "_worker_logs_enabled", False)


@contextlib.contextmanager
def _override_attribute(module: Any, name: str, value: object) -> Iterator[None]:
    original = getattr(module, name, value)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, original)
