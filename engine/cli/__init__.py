"""The ``onnx-engine`` command. Main thread.

So that ``--help`` starts fast, a command imports numpy and onnxruntime only once it runs.
"""

import io
import logging
import signal
import sys
from typing import Any

import click

import engine
from engine.cli import bench, demo, describe, devices, run
from engine.cli.terminal import CommandError, format_error

_INTERRUPTED_EXIT_CODE = 130


class _CommandGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits without a message
        except (engine.EngineError, OSError, MemoryError) as error:
            raise CommandError(format_error(error) or "out of memory") from None
        except KeyboardInterrupt:
            click.echo("Interrupted", err=True)
            ctx.exit(_INTERRUPTED_EXIT_CODE)


commands = _CommandGroup(
    "onnx-engine",
    [describe.describe, devices.devices, run.run, bench.bench, demo.demo],
    help="Run, inspect and measure ONNX models.",
    context_settings={"help_option_names": ["-h", "--help"]},
)
click.version_option(package_name="onnx-engine", message="%(package)s %(version)s")(commands)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwinds, removing partial files
    logging.getLogger("engine").addHandler(logging.NullHandler())  # errors are reported per file
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    commands(prog_name="onnx-engine")
