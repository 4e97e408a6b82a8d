"""From a device's name and options to an onnxruntime execution provider."""

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnxruntime as ort

from engine.errors import DeviceError, EngineError, InvalidArgumentError
from engine.options import Options, StrPath, format_suggestions, get_device_kind
from engine.runtime.failures import format_error

type Provider = tuple[str, Mapping[str, Any]]
type DeviceFactory = Callable[[int | None, Mapping[str, Any]], Provider]
"""Takes the index in ``name:index``, if any, and ``device_options``."""

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
TENSORRT_PROVIDER = "TensorrtExecutionProvider"


def _make_single_factory(provider: str) -> DeviceFactory:
    def factory(index: int | None, options: Mapping[str, Any]) -> Provider:
        if index:
            raise DeviceError(f"there is no device number {index} for {provider}")
        return provider, options

    return factory


def _resolve_cpu(index: int | None, options: Mapping[str, Any]) -> Provider:
    if options:  # onnxruntime would ignore them
        raise InvalidArgumentError(f"device 'cpu' takes no device_options, got {list(options)}")
    return _make_single_factory(CPU_PROVIDER)(index, options)


def _make_indexed_factory(provider: str, **defaults: Any) -> DeviceFactory:
    return lambda index, options: (provider, {"device_id": index or 0, **defaults, **options})


def _resolve_openvino(index: int | None, options: Mapping[str, Any]) -> Provider:
    # Left alone, OpenVINO computes in 16 bits wherever the hardware can.
    defaults = {"device_type": "CPU", "precision": "ACCURACY"}
    return _make_single_factory("OpenVINOExecutionProvider")(index, {**defaults, **options})


_factories: dict[str, DeviceFactory] = {
    "cpu": _resolve_cpu,
    "cuda": _make_indexed_factory(CUDA_PROVIDER, use_tf32=0),
    "tensorrt": _make_indexed_factory(TENSORRT_PROVIDER),
    "migraphx": _make_indexed_factory("MIGraphXExecutionProvider"),
    "cann": _make_indexed_factory("CANNExecutionProvider"),
    "openvino": _resolve_openvino,
    "coreml": _make_single_factory("CoreMLExecutionProvider"),
}


def register_device(name: str, factory: DeviceFactory, *, library: StrPath | None = None) -> None:
    """Make ``name`` and ``name:index`` usable as a device, in every session of the process.

    ``library`` is the shared library of a plugin execution provider, which is loaded now.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name) or not callable(factory):
        raise InvalidArgumentError("register_device takes a name with no colon, and a function")
    if library is not None and name.lower() not in _factories:
        try:
            ort.register_execution_provider_library(name, os.path.abspath(library))
        except Exception as error:  # onnxruntime's errors share no narrower base
            message = f"cannot load the library {library!r} of device {name!r}"
            raise DeviceError(f"{message}: {format_error(error)}") from None
    if _factories.setdefault(name.lower(), factory) is not factory:
        raise InvalidArgumentError(f"device {name!r} is already registered")


def list_device_names() -> list[str]:
    return list(_factories)


def select_device[T](options: Options, attempt: Callable[[Options], T]) -> T:
    """Call ``attempt`` with each device of a list in turn, until it raises no ``DeviceError``.

    ``device_options`` apply to the devices of the first one's kind.
    """
    if isinstance(devices := options["device"], str):
        return attempt(options)
    reasons = []
    for device in devices:
        is_first_kind = get_device_kind(device) == get_device_kind(devices)
        device_options = options["device_options"] if is_first_kind else {}
        try:
            return attempt({**options, "device": device, "device_options": device_options})
        except DeviceError as error:
            reasons.append(str(error))
    raise DeviceError(f"none of the devices {list(devices)} works: {'; '.join(reasons)}")


def list_providers(provider: str, options: Mapping[str, Any]) -> list[Provider]:
    """For a session, by precedence. onnxruntime appends the CPU provider."""
    providers: list[Provider] = [(provider, dict(options))]
    if provider in (CUDA_PROVIDER, TENSORRT_PROVIDER):
        _load_cuda_libraries()
    if provider == TENSORRT_PROVIDER:
        providers.append(_factories["cuda"](int(options.get("device_id", 0)), {}))
    return providers


@functools.cache
def _load_cuda_libraries() -> None:
    """Those from NVIDIA's Python packages are not on the loader's search path."""
    ort.preload_dlls()


def resolve_device(device: str | Sequence[str], options: Mapping[str, Any]) -> Provider:
    """The provider for ``device``, which this build of onnxruntime or a plugin has."""
    assert isinstance(device, str), "select_device reduces a list to one name"
    parts = re.fullmatch(r"([\w-]+)(?::(\d+))?", device.lower())
    if parts is None or parts[1] not in _factories:
        raise DeviceError(f"unknown device {device!r}; {format_suggestions(device, _factories)}")
    index = int(parts[2]) if parts[2] else None
    try:
        provider, settings = _factories[parts[1]](index, dict(options))
        settings = dict(settings)
    except EngineError:
        raise
    except Exception as error:
        raise DeviceError(
            f"the factory of device {device!r} must return (provider, options): {error!r}"
        ) from error
    if provider not in (available := ort.get_available_providers()):
        raise DeviceError(
            f"device {device!r} needs {provider}, and the installed build of onnxruntime "
            f"has only {', '.join(available)}"
        )
    return provider, settings
