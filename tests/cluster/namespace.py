"""Runs Python where Ray can reach nothing but loopback: ``python -m tests.cluster.namespace ARGS``.

Ray probes outside addresses, cloud metadata among them. So it gets a network namespace of its own,
where the machine allows one.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_DISABLE_DOCKER_CPU_WARNING": "1",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # workers use sys.executable, also under `uv run`
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
}
_INSIDE = "--inside"
_SET_INTERFACE_FLAGS, _UP_AND_RUNNING = 0x8914, 0x41


def command(*arguments):
    return [sys.executable, __file__, *map(str, arguments)]


def _main(arguments):
    os.environ.update(RAY_ENVIRONMENT)
    if arguments[0] == _INSIDE:
        with socket.socket() as control_socket:
            request = struct.pack("16sH22x", b"lo", _UP_AND_RUNNING)
            fcntl.ioctl(control_socket, _SET_INTERFACE_FLAGS, request)
        arguments = arguments[1:]
    elif shutil.which("unshare"):
        for flags in "-n", "-rn":
            if not subprocess.run(["unshare", flags, "true"], capture_output=True).returncode:
                os.execvp("unshare", ["unshare", flags, *command(_INSIDE, *arguments)])
    os.execv(sys.executable, [sys.executable, *arguments])


if __name__ == "__main__":
    _main(sys.argv[1:])
