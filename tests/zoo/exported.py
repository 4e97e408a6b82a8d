"""Models exported from published PyTorch weights, each by a script in a subprocess."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.zoo.cache import get_cached_file

EXPORTERS = ("torchscript", "dynamo")

_TORCH_EXPORT = Path(__file__).with_name("torch_export.py")
_TORCH_DECODER_EXPORT = Path(__file__).with_name("torch_decoder_export.py")


def resnet18(exporter: str = "torchscript") -> Path:
    """pixel_values [batch, 3, 224, 224] -> logits. The dynamo export has external data."""
    return _export_model(_TORCH_EXPORT, f"resnet18_{exporter}.onnx", "resnet18", exporter)


def distilbert(exporter: str = "torchscript") -> Path:
    """input_ids, attention_mask [batch, sequence] -> last_hidden_state [batch, sequence, 768]."""
    return _export_model(_TORCH_EXPORT, f"distilbert_{exporter}.onnx", "distilbert", exporter)


def whisper_encoder() -> Path:
    """Of whisper-tiny: input_features [batch, 80, 3000] -> last_hidden_state [batch, 1500, 384]."""
    return _export_model(_TORCH_EXPORT, "whisper_encoder.onnx", "whisper_encoder", "torchscript")


def dinov2() -> Path:
    """DINOv2 small: pixel_values [batch, 3, 224, 224] -> last_hidden_state [batch, 257, 384]."""
    return _export_model(_TORCH_EXPORT, "dinov2.onnx", "dinov2", "torchscript")


def resnet50() -> Path:
    """pixel_values [batch, 3, 224, 224] -> logits [batch, 1000]."""
    return _export_model(_TORCH_EXPORT, "resnet50.onnx", "resnet50", "torchscript")


def vit_base() -> Path:
    """330 MB: pixel_values [batch, 3, 224, 224] -> logits [batch, 1000]."""
    return _export_model(_TORCH_EXPORT, "vit_base.onnx", "vit_base", "torchscript")


def bert_base() -> Path:
    """420 MB, with the inputs and the output of `distilbert`."""
    return _export_model(_TORCH_EXPORT, "bert_base.onnx", "bert_base", "torchscript")


def distilgpt2() -> Path:
    """One decoding step with a key-value cache. The script that exports it lists its tensors."""
    return _export_model(Path(__file__).with_name("export_distilgpt2.py"), "distilgpt2.onnx")


def export_decoder(repository: str, exporter: str) -> Path:
    """One decoding step, from `past_key_values.*` to `present.*` as Optimum names them."""
    name = f"{Path(repository).name}_step_{exporter}.onnx"
    return _export_model(_TORCH_DECODER_EXPORT, name, repository, exporter)


def reference(model: Path) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Three rows of inputs to `resnet18` or `distilbert`, and PyTorch's outputs for them."""
    tensors = {"input": {}, "output": {}}
    with np.load(model.with_suffix(".npz")) as archive:
        for key, array in archive.items():
            direction, name = key.split(".", 1)
            tensors[direction][name] = array
    return tensors["input"], tensors["output"]


def _export_model(script: Path, name: str, *arguments: str) -> Path:
    def write_file(path: Path) -> None:
        no_telemetry = {"HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
        subprocess.run(
            [sys.executable, script, *arguments, path], env=os.environ | no_telemetry, check=True
        )

    return get_cached_file(name, write_file, recipe=script)
