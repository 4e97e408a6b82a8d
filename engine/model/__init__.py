"""ONNX models as data: loading, subgraph extraction, compilation and the compiled-model cache."""

from engine.model.cache import ModelCache
from engine.model.compiled import CompiledModel
from engine.model.compiler import compile_model
from engine.model.loading import load_model
from engine.model.model import Model
from engine.model.randomness import reseed_model
from engine.model.source import ModelSource, Source, capture_source
from engine.model.summary import ModelSummary, read_model_summary

__all__ = [
    "CompiledModel",
    "Model",
    "ModelCache",
    "ModelSource",
    "ModelSummary",
    "Source",
    "capture_source",
    "compile_model",
    "load_model",
    "read_model_summary",
    "reseed_model",
]
