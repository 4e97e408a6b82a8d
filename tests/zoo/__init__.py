"""Models and sample data for the tests and benchmarks: `from tests import zoo`.

A model's function returns the path of a file that is downloaded or built on first use and cached
outside the repository (see `cache.get_cache_directory`). Treat the file as read-only.
"""

from tests.zoo.built import build_dense_cnn, channel_means, forest, tiny_mlp, wide_mlp
from tests.zoo.exported import (
    EXPORTERS,
    bert_base,
    dinov2,
    distilbert,
    distilgpt2,
    reference,
    resnet18,
    resnet50,
    vit_base,
    whisper_encoder,
)
from tests.zoo.published import (
    basic_pitch,
    custom_operator_library,
    magika,
    minilm,
    minilm_int8,
    minilm_tokenizer,
    piper,
    silero,
)
from tests.zoo.samples import minilm_inputs, piper_inputs, sentences, silero_frames, speech

__all__ = [
    "EXPORTERS",
    "basic_pitch",
    "bert_base",
    "build_dense_cnn",
    "channel_means",
    "custom_operator_library",
    "dinov2",
    "distilbert",
    "distilgpt2",
    "forest",
    "magika",
    "minilm",
    "minilm_inputs",
    "minilm_int8",
    "minilm_tokenizer",
    "piper",
    "piper_inputs",
    "reference",
    "resnet18",
    "resnet50",
    "sentences",
    "silero",
    "silero_frames",
    "speech",
    "tiny_mlp",
    "vit_base",
    "whisper_encoder",
    "wide_mlp",
]
