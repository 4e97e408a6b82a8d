"""A script that exports one decoding step of a published PyTorch model, with Optimum's names.

    python torch_decoder_export.py REPOSITORY {torchscript,dynamo} OUT.onnx

It runs in a process of its own, so that no test imports torch.
"""

import sys
import warnings

import torch
import transformers
from transformers import DynamicCache, EncoderDecoderCache

BATCH_SIZE, NEW_LENGTH, PAST_LENGTH, SOURCE_LENGTH = 2, 3, 5, 7


def create_cache(tensors):
    cache = DynamicCache()
    for layer, (key, value) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(key, value, layer)
    return cache


def flatten_cache(cache):
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


class CausalStep(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, *past):
        cache = create_cache(past)
        logits = self.model(
            input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=cache,
        ).logits
        return logits, *flatten_cache(cache)


class CrossAttentionStep(CausalStep):
    """Its cross-attention caches are inputs only, as in Optimum's `decoder_with_past_model`."""

    def forward(self, input_ids, *past):
        caches = create_cache(past[: len(past) // 2]), create_cache(past[len(past) // 2 :])
        # With a cross-attention cache, only the shape of the encoder's output is read.
        encoder_output = past[-1].transpose(1, 2).flatten(2)
        logits = self.model(
            decoder_input_ids=input_ids,
            encoder_outputs=(encoder_output,),
            past_key_values=EncoderDecoderCache(*caches),
        ).logits
        return logits, *flatten_cache(caches[0])


def export_model(repository, exporter, path):
    config = transformers.AutoConfig.from_pretrained(repository)
    head_count = config.num_attention_heads
    token_ids = torch.ones(BATCH_SIZE, NEW_LENGTH, dtype=torch.int64)
    inputs = {"input_ids": (token_ids, {0: "batch", 1: "new"})}
    if config.is_encoder_decoder:
        loader, step_class = transformers.AutoModelForSeq2SeqLM, CrossAttentionStep
        lengths = {"decoder.": ("past", PAST_LENGTH), "encoder.": ("source", SOURCE_LENGTH)}
    else:
        loader, step_class = transformers.AutoModelForCausalLM, CausalStep
        lengths = {"": ("past", PAST_LENGTH)}
        mask = torch.ones(BATCH_SIZE, PAST_LENGTH + NEW_LENGTH, dtype=torch.int64)
        inputs["attention_mask"] = mask, {0: "batch", 1: "total"}
        inputs["position_ids"] = token_ids.clone(), {0: "batch", 1: "new"}
    outputs = {"logits": {0: "batch", 1: "new"}}
    for attention, (axis_name, length) in lengths.items():
        for layer in range(config.num_hidden_layers):
            for name in f"{layer}.{attention}key", f"{layer}.{attention}value":
                past = torch.zeros(BATCH_SIZE, head_count, length, config.hidden_size // head_count)
                inputs[f"past_key_values.{name}"] = past, {0: "batch", 2: axis_name}
                if axis_name == "past":
                    outputs[f"present.{name}"] = {0: "batch", 2: "total"}
    tensors, axes = zip(*inputs.values(), strict=True)
    if exporter == "dynamo":
        count = sum(not name.startswith("past") for name in inputs)
        options = {"dynamo": True, "dynamic_shapes": (*axes[:count], axes[count:])}
    else:
        options = {"dynamo": False, "dynamic_axes": dict(zip(inputs, axes, strict=True)) | outputs}
    torch.onnx.export(
        step_class(loader.from_pretrained(repository, attn_implementation="eager")).eval(),
        tensors,
        path,
        input_names=list(inputs),
        output_names=list(outputs),
        opset_version=18,
        verbose=False,
        **options,
    )


if __name__ == "__main__":
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        export_model(*sys.argv[1:])
