"""Decoders: SmolLM2-135M-Instruct from onnxruntime-genai's model builder, and whisper-tiny's."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx

from tests.zoo.cache import get_cached_file
from tests.zoo.published import download_whisper_decoder

_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def export_smollm2(precision: str = "fp32") -> Path:
    """Return the cached export for `precision`, "fp32" or "int4".

    input_ids, attention_mask, past_key_values.N.{key,value} [batch, 3, past, 64] -> logits,
    present.N.{key,value}, for 30 layers. The directory also loads in onnxruntime-genai.
    """

    def run_builder(path: Path) -> None:
        from huggingface_hub import snapshot_download

        telemetry_variables = "HF_HUB_DISABLE_TELEMETRY", "ORT_DISABLE_TELEMETRY"
        source = snapshot_download(_SMOLLM2, allow_patterns=["*.json", "*.txt", "*.safetensors"])
        with tempfile.TemporaryDirectory() as cache_directory:
            command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
            command += ["-i", source, "-o", path.parent, "-c", cache_directory, "-p", precision]
            command += ["--extra_options", "hf_token=false", f"filename={path.name}"]
            environment = os.environ | dict.fromkeys(telemetry_variables, "1")
            subprocess.run(command, env=environment, check=True)

    return get_cached_file(f"smollm2_{precision}.onnx", run_builder)


def download_smollm2_tokenizer() -> Path:
    """Return a file for `tokenizers.Tokenizer.from_file`."""

    def download_file(path: Path) -> None:
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(_SMOLLM2, "tokenizer.json"), path)

    return get_cached_file("smollm2_tokenizer.json", download_file)


def extract_whisper_decoder() -> Path:
    """Return the branch of `download_whisper_decoder` that uses the cache, as a model."""

    def write_file(path: Path) -> None:
        model = onnx.load(download_whisper_decoder())
        (node,) = model.graph.node
        branch = onnx.helper.get_node_attr_value(node, "then_branch")
        model.graph.ClearField("node")
        model.graph.node.extend(branch.node)
        input_names = [i.name for i in model.graph.input if i.name.startswith(("input", "past"))]
        output_names = [o.name for o in model.graph.output if ".encoder." not in o.name]
        onnx.save(onnx.utils.Extractor(model).extract_model(input_names, output_names), path)

    return get_cached_file("whisper_decoder.onnx", write_file)
