"""Real text and speech to feed the models, and its encoding as their inputs."""

import functools
import json
import random
import re
from pathlib import Path

import numpy as np

from tests.zoo import published
from tests.zoo.cache import get_cached_file

SAMPLE_RATE = 16_000

# IPA for: "The morning train leaves at seven, so please be on the platform early. If it is late, we
# will wait in the small cafe by the bridge. Bring a warm coat, because the wind from the sea is
# cold at this time of year."
_SPEECH_PHONEMES = (
    "ðə mˈɔːɹnɪŋ tɹˈeɪn lˈiːvz æt sˈɛvən, sˌoʊ plˈiːz biː ɔnðə plˈætfɔːɹm ˈɜːli. "  # noqa: RUF001
    "ɪf ɪɾ ɪz lˈeɪt, wiː wɪl wˈeɪt ɪnðə smˈɔːl kæfˈeɪ baɪ ðə bɹˈɪdʒ. "  # noqa: RUF001
    "bɹˈɪŋ ɐ wˈɔːɹm kˈoʊt, bɪkˈʌz ðə wˈɪnd fɹʌmðə sˈiː ɪz kˈoʊld æt ðɪs tˈaɪm ʌv jˈɪɹ."  # noqa: RUF001
)


def sentences() -> list[str]:
    """Over 1,000 sentences of 3 to 60 words from Python's language reference, in a fixed order."""
    from pydoc_data.topics import topics

    matches = set()
    for paragraph in "\n\n".join(topics.values()).split("\n\n"):
        for sentence in re.split(r"(?<=\.) (?=[A-Z])", " ".join(paragraph.split())):
            is_prose = re.fullmatch(r"[A-Z][\w ,;:'\"()\u2019-]+\.", sentence)
            if is_prose and 3 <= len(sentence.split()) <= 60:
                matches.add(sentence)
    return random.Random(0).sample(sorted(matches), len(matches))


def speech() -> np.ndarray:
    """At least 13 s of 16 kHz float32 audio: 1 s of silence, piper's speech, 1 s of silence."""

    def write_file(path: Path) -> None:
        from onnxruntime import InferenceSession
        from scipy.signal import resample_poly

        voice = InferenceSession(published.piper(), providers=["CPUExecutionProvider"])
        (waveform,) = voice.run(None, piper_inputs(_SPEECH_PHONEMES))
        voice_rate = _load_piper_config()["audio"]["sample_rate"]
        samples = resample_poly(waveform.ravel(), SAMPLE_RATE, voice_rate)
        np.save(path, np.pad(samples, SAMPLE_RATE).astype(np.float32))

    return np.load(get_cached_file("speech.npy", write_file, recipe=__file__))


def silero_frames() -> np.ndarray:
    """`speech()` as Silero VAD's inputs [steps, 1, 576]: 64 of context, then 512 new samples."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(speech(), (64, 0)), 576)
    return windows[::512, None].copy()


def minilm_inputs(text: str) -> dict[str, np.ndarray]:
    """MiniLM's three inputs for one text, each int64 [1, length], with no padding."""
    ids = np.array([_load_minilm_tokenizer().encode(text).ids], np.int64)
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }


def piper_inputs(phonemes: str) -> dict[str, np.ndarray]:
    """The voice's inputs for IPA symbols or lower-case letters, with the noise scales at 0."""
    phoneme_ids = _load_piper_config()["phoneme_id_map"]
    ids = [phoneme_id for symbol in "_".join(f"^{phonemes}$") for phoneme_id in phoneme_ids[symbol]]
    return {
        "input": np.array([ids], np.int64),
        "input_lengths": np.array([len(ids)], np.int64),
        "scales": np.array([0, 1, 0], np.float32),
    }


def _load_piper_config() -> dict:
    return json.loads(published.piper_config().read_text("utf-8"))


@functools.cache
def _load_minilm_tokenizer():
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(published.minilm_tokenizer()))
    tokenizer.no_padding()
    return tokenizer
