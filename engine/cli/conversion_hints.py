"""How to convert a file that the command cannot read, by its extension. Pure functions."""

import os

INPUT_EXTENSIONS = (".bin", ".npy", ".npz", ".pb")

_MODEL_HINTS = {
    (".pt", ".pth", ".ckpt"): "export a PyTorch model with torch.onnx.export",
    (".safetensors", ".bin", ".gguf"): (
        "export a Hugging Face model with `optimum-cli export onnx --model NAME DIRECTORY`"
    ),
    (".h5", ".keras"): "export a Keras model with model.export('model.onnx', format='onnx')",
    (".pb", ".tflite"): "convert a TensorFlow model with `python -m tf2onnx.convert`",
    (".pkl", ".pickle", ".joblib"): "convert a scikit-learn model with skl2onnx.to_onnx",
    (".zip", ".tar", ".gz", ".tgz"): "extract the archive, and pass the .onnx file in it",
}
_INPUT_HINTS = {
    (".csv",): "np.save('x.npy', np.loadtxt(path, delimiter=',', ndmin=2))",
    (".txt", ".tsv"): "np.save('x.npy', np.loadtxt(path, ndmin=2))",
    (".json",): "np.save('x.npy', json.load(open(path)))",
    (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff"): (
        "np.save, after PIL.Image.open(path) and the model's resizing and normalization"
    ),
    (".wav", ".flac", ".ogg", ".mp3"): (
        "np.save, after soundfile.read(path) and resampling to the model's sample rate"
    ),
    (".pt", ".pth"): "np.save('x.npy', torch.load(path).numpy())",
    (".safetensors",): "np.savez('x.npz', **safetensors.numpy.load_file(path))",
}


def get_model_hint(path: str) -> str | None:
    """Return how to obtain an ONNX model from ``path``, if its format is recognized."""
    if os.path.isdir(path):
        return "pass the .onnx file in the directory, or export the model to ONNX first"
    return _find_hint(_MODEL_HINTS, path)


def format_unsupported_input(path: str) -> str:
    """Return the error message for a ``path`` whose extension is not in ``INPUT_EXTENSIONS``."""
    hint = _find_hint(_INPUT_HINTS, path) or "np.save('x.npy', array), or name raw data *.bin"
    return (
        f"expected a file that ends in one of {', '.join(INPUT_EXTENSIONS)}; convert it with {hint}"
    )


def _find_hint(hints: dict[tuple[str, ...], str], path: str) -> str | None:
    return next((hint for suffixes, hint in hints.items() if path.lower().endswith(suffixes)), None)
