"""Four libraries that create their own onnxruntime sessions, used through their public APIs."""

import contextlib
import copy
import pydoc_data.topics
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime as ort

from tests import zoo


@dataclass(frozen=True)
class Library:
    handle_request: Callable[[int], object]
    """Computes the result of the request with this index. Any thread may call it."""
    sessions: list
    """The ``InferenceSession`` objects that the library created."""


def load_fastembed(thread_count):
    from fastembed import TextEmbedding

    name = "sentence-transformers/all-MiniLM-L6-v2"
    path = str(zoo.cache.get_cached_file("fastembed_minilm", _write_minilm_directory))
    with tempfile.TemporaryDirectory() as cache_directory:
        model = TextEmbedding(name, cache_directory, thread_count, specific_model_path=path)
    sentences = zoo.sentences()
    return Library(
        lambda index: list(model.embed([sentences[index % len(sentences)]])), [model.model.model]
    )


def load_rapidocr(thread_count):
    import cv2
    from rapidocr import RapidOCR

    parameters = {
        "Global.log_level": "error",
        "Det.limit_side_len": 64,
        "EngineConfig.onnxruntime.intra_op_num_threads": thread_count or -1,
    }
    reader = RapidOCR(params=parameters)

    def read_text(index):
        image = np.full((64, 256, 3), 255, np.uint8)
        cv2.putText(image, f"Order {1000 + index}", (10, 42), cv2.FONT_HERSHEY_SIMPLEX, 1, 0, 2)
        result = reader(image)
        return [result.txts, result.scores, result.boxes]

    assert read_text(0)[0] == ("Order 1000",)  # it loads its models on first use
    stages = reader.text_det, reader.text_cls, reader.text_rec
    return Library(read_text, [stage.session.session for stage in stages])


def load_magika(thread_count):
    from magika import Magika

    with _set_default_thread_count(thread_count):
        classifier = Magika()
    documents = [text.encode() for text in pydoc_data.topics.topics.values()]

    def identify_document(index):
        result = classifier.identify_bytes(documents[index % len(documents)])
        return [result.dl.label, result.score]

    return Library(identify_document, [classifier._onnx_session])


def load_silero_vad(thread_count):
    """The wrapper always sets one intra-op thread, so ``thread_count`` has no effect."""
    import torch
    from silero_vad import load_silero_vad

    wrapper = load_silero_vad(onnx=True)
    speech = torch.from_numpy(zoo.speech().copy())

    def detect_speech(index):
        start = 16_000 + index % 128 * 1024
        # The wrapper holds one stream's state. Its shallow copies share the session.
        return copy.copy(wrapper).audio_forward(speech[start : start + 16 * 512], 16_000).numpy()

    return Library(detect_speech, [wrapper.session])


LOADERS = {
    "fastembed": load_fastembed,
    "rapidocr": load_rapidocr,
    "magika": load_magika,
    "silero-vad": load_silero_vad,
}
"""Each takes the intra-op thread count, or ``None`` for the library's default."""


def _write_minilm_directory(directory: Path):
    from huggingface_hub import hf_hub_download

    directory.mkdir()
    shutil.copyfile(zoo.minilm(), directory / "model.onnx")
    for name in "config", "tokenizer", "tokenizer_config", "special_tokens_map":
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"{name}.json")
        shutil.copyfile(path, directory / f"{name}.json")


def _set_default_thread_count(thread_count):
    """For a library that has no setting for it."""
    if thread_count is None:
        return contextlib.nullcontext()
    settings, session_class = ort.SessionOptions(), ort.InferenceSession
    settings.intra_op_num_threads = thread_count
    return mock.patch.object(
        ort, "InferenceSession", lambda path, **options: session_class(path, settings, **options)
    )
