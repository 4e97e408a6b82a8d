"""``onnx-engine devices``, and device selection by index. Main thread."""

import click

import engine
from engine.cli.terminal import CommandError, json_option, print_json, print_table


@click.command()
@json_option
def devices(as_json: bool) -> None:
    """List the devices that work on this machine."""
    if as_json:
        print_json(engine.devices())
    else:
        print_table(["Index", "Device"], enumerate(engine.devices()))


def resolve_device(text: str) -> str | None:
    """Return the device name for a ``--device`` value, or ``None`` for the default device."""
    if not text.isdecimal():
        return text.lower()
    if not (index := int(text)):
        return None
    if index >= len(names := engine.devices()):
        available = ", ".join(f"{device_index} ({name})" for device_index, name in enumerate(names))
        raise CommandError(f"there is no device {index}; this machine has {available}")
    return names[index]
