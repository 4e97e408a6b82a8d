"""Translates the settings of a plain onnxruntime session into the engine's options.

``SessionOptions`` can list neither its config entries nor its initializers, so both are probed by
name. Custom operator libraries and dimension overrides show only when the engine loads the model.
"""

import functools
import mmap
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as native_module

from engine.options import Options
from engine.runtime.devices import CPU_PROVIDER
from engine.runtime.ort_session import _OPTIMIZATION_LEVELS
from engine.runtime.types import is_exotic, read_spec

_CUDA_PROVIDER = "CUDAExecutionProvider"
_AZURE_PROVIDER = "AzureExecutionProvider"
"""It executes no node, and is the first of ``get_available_providers()`` in the CPU build."""
_LEVEL_NAMES: dict[Any, Any] = {level: name for name, level in _OPTIMIZATION_LEVELS.items()}
_CONFIG_PREFIXES = b"session", b"optimization", b"mlas", b"ep"
_FILE_CONFIG_KEY = re.compile(r"external_|ep\.context|model_format|ort_model|compile|_file$")
"""Entries on how a model is read or written, which the engine does in its own way."""


class UnsupportedSettingError(Exception):
    """The engine cannot reproduce a session. The message names the setting."""


def translate_settings(session: Any) -> Options:
    """The options with which the engine computes what the plain ``session`` does."""
    settings = session.get_session_options()
    is_unsupported = {
        "enable_profiling": settings.enable_profiling,
        "use_deterministic_compute": settings.use_deterministic_compute,
        "use_per_session_threads=False": not settings.use_per_session_threads,
        str(level := settings.graph_optimization_level): level not in _LEVEL_NAMES,
    }
    for name, is_set in is_unsupported.items():
        if is_set:
            raise UnsupportedSettingError(f"sess_options sets {name}")
    for argument in *session.get_inputs(), *session.get_outputs():
        if re.search("sparse|opaque", argument.type) or is_exotic(read_spec(argument)):
            raise UnsupportedSettingError(f"{argument.name!r} has the type {argument.type}")
    return {
        **_translate_providers(session),
        "threads": settings.intra_op_num_threads if settings.intra_op_num_threads > 0 else None,
        "optimization": _LEVEL_NAMES[level],
        "memory_reuse": settings.enable_cpu_mem_arena,
    }


def read_config(settings: Any) -> dict[str, str]:
    """The config entries of a ``SessionOptions``."""
    config = {}
    for key in _list_config_keys():
        try:
            config[key] = settings.get_session_config_entry(key)
        except RuntimeError:  # not set
            continue
        if _FILE_CONFIG_KEY.search(key):
            raise UnsupportedSettingError(f"sess_options sets {key}")
    return config


def check_initializers(settings: Any, tensors: Iterable[onnx.TensorProto]) -> None:
    """Refuse ``settings`` that replace any of ``tensors``.

    onnxruntime raises if a name is added twice, which is the only way to look one up.
    """
    settings = _copy_settings(settings)
    placeholder = np.zeros(1, np.uint8)
    value = ort.OrtValue.ortvalue_from_numpy(placeholder)
    names: set[str] = set()
    locations: set[str] = set()
    for tensor in tensors:
        names.add(tensor.name)
        locations.update(entry.value for entry in tensor.external_data if entry.key == "location")
    try:
        for name in names - {""}:
            settings.add_initializer(name, value)
            settings.add_external_initializers([name], [value])
        for name in locations:
            settings.add_external_initializers_from_files_in_memory([name], [placeholder], [1])
    except Exception:  # onnxruntime's errors share no narrower base
        raise UnsupportedSettingError(f"sess_options replaces the data of {name!r}") from None


def _copy_settings(settings: Any) -> Any:
    """Only a session copies them, and it discards external initializers once it is initialized."""
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21]> g () => () {}')
    session = native_module.InferenceSession(settings, model.SerializeToString(), False, False)
    return session.session_options


def _translate_providers(session: Any) -> Options:
    providers = [name for name in session.get_providers() if name != _AZURE_PROVIDER]
    if providers[:1] == [CPU_PROVIDER]:
        return {"device": "cpu"}
    if providers != [_CUDA_PROVIDER, CPU_PROVIDER]:
        raise UnsupportedSettingError(f"providers is {providers}")
    device_options = session.get_provider_options()[_CUDA_PROVIDER]
    for key in "enable_cuda_graph", "has_user_compute_stream":
        if device_options.get(key, "0") != "0":
            raise UnsupportedSettingError(f"provider_options sets {key}")
    return {"device": f"cuda:{device_options['device_id']}", "device_options": device_options}


@functools.cache
def _list_config_keys() -> list[str]:
    """Every key that the installed onnxruntime reads is a string constant in its binary."""
    with (
        open(native_module.__file__, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as binary,
    ):
        patterns = [prefix + rb"\.[a-z0-9_.]+(?=\0)" for prefix in _CONFIG_PREFIXES]
        return sorted({key.decode() for each in patterns for key in re.findall(each, binary)})
