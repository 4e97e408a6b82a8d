"""A script that exports a published PyTorch model, and saves PyTorch's outputs beside it.

    python torch_export.py NAME {torchscript,dynamo} OUT.onnx

It runs in a process of its own, so that no test imports torch.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers

TEXTS = [
    "The engine merges jobs only where it has shown that their rows are independent.",
    "A short one.",
    "Padding must not change the answer.",
]


class FirstOutput(torch.nn.Module):
    """Call a transformers model with positional tensors, and return only its first output."""

    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, tensors, strict=True)))[0]


def load_resnet18():
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-18")
    return model, {"pixel_values": torch.randn(3, 3, 224, 224)}, "logits", {0: "batch"}


def load_distilbert():
    name = "distilbert/distilbert-base-uncased"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        TEXTS, padding=True, return_tensors="pt"
    )
    inputs = {key: tokens[key] for key in ("input_ids", "attention_mask")}
    model = transformers.DistilBertModel.from_pretrained(name)
    return model, inputs, "last_hidden_state", {0: "batch", 1: "sequence"}


def load_whisper_encoder():
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return model, {"input_features": torch.randn(2, 80, 3000)}, "last_hidden_state", {0: "batch"}


def load_dinov2():
    model = transformers.Dinov2Model.from_pretrained("facebook/dinov2-small")
    return model, {"pixel_values": torch.randn(2, 3, 224, 224)}, "last_hidden_state", {0: "batch"}


def load_resnet50():
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return model, {"pixel_values": torch.randn(2, 3, 224, 224)}, "logits", {0: "batch"}


def load_vit_base():
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return model, {"pixel_values": torch.randn(2, 3, 224, 224)}, "logits", {0: "batch"}


def load_bert_base():
    name = "google-bert/bert-base-uncased"
    return transformers.BertModel.from_pretrained(name), *load_distilbert()[1:]


LOADERS = {
    "resnet18": load_resnet18,
    "resnet50": load_resnet50,
    "distilbert": load_distilbert,
    "whisper_encoder": load_whisper_encoder,
    "dinov2": load_dinov2,
    "vit_base": load_vit_base,
    "bert_base": load_bert_base,
}


def export_model(name: str, exporter: str, path: Path) -> None:
    torch.manual_seed(0)
    model, inputs, output, dynamic_axes = LOADERS[name]()
    module = FirstOutput(model, list(inputs)).eval()
    tensors = tuple(inputs.values())
    np.savez(
        path.with_suffix(".npz"),
        **{f"input.{key}": tensor.numpy() for key, tensor in inputs.items()},
        **{f"output.{output}": module(*tensors).numpy()},
    )
    options = {
        "torchscript": {
            "dynamo": False,
            "dynamic_axes": dict.fromkeys([*inputs, output], dynamic_axes),
        },
        "dynamo": {"dynamo": True, "dynamic_shapes": ((dynamic_axes,) * len(inputs),)},
    }[exporter]
    torch.onnx.export(
        module,
        tensors,
        path,
        input_names=list(inputs),
        output_names=[output],
        opset_version=18,
        verbose=False,
        **options,
    )


if __name__ == "__main__":
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        export_model(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
