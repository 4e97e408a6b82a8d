"""Export distilgpt2 to ONNX with a key-value cache: `python export_distilgpt2.py OUT.onnx`.

Needs `torch` and `transformers`. For each of the six layers, numbered from 0, the graph has:

    inputs   input_ids                      int64    [batch, new]
             past_key_N, past_value_N       float32  [batch, 12, past, 64]
    outputs  logits                         float32  [batch, new, 50257]
             present_key_N, present_value_N float32  [batch, 12, past + new, 64]

`past` is 0 on the first step. Positions and the causal mask follow from it inside the graph, so
once a stream holds the cache, a step needs only `input_ids`.
"""

import argparse
import warnings

import torch
from transformers import DynamicCache, GPT2LMHeadModel


class DecodingStep(torch.nn.Module):
    """One decoding step with the cache as plain input and output tensors."""

    def __init__(self, model: GPT2LMHeadModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, *past: torch.Tensor) -> tuple[torch.Tensor, ...]:
        cache = DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        past_length = past[0].shape[2]
        all_positions = torch.arange(past_length + input_ids.shape[1])
        positions = all_positions[past_length:]
        is_future = all_positions[None, :] > positions[:, None]
        logits = self.model(
            input_ids,
            past_key_values=cache,
            position_ids=positions[None],
            attention_mask=torch.where(is_future, torch.finfo(torch.float32).min, 0.0)[None, None],
        ).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def export_model(path: str) -> None:
    model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")
    config = model.config
    cache_names = [
        f"{kind}_{layer}" for layer in range(config.n_layer) for kind in ("key", "value")
    ]
    past_names = [f"past_{cache_name}" for cache_name in cache_names]
    present_names = [f"present_{cache_name}" for cache_name in cache_names]
    past = torch.zeros(2, config.n_head, 5, config.n_embd // config.n_head)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            DecodingStep(model).eval(),
            (torch.zeros(2, 3, dtype=torch.int64), *(past.clone() for _ in cache_names)),
            path,
            input_names=["input_ids", *past_names],
            output_names=["logits", *present_names],
            dynamic_axes={
                **{name: {0: "batch", 1: "new"} for name in ("input_ids", "logits")},
                **{name: {0: "batch", 2: "past"} for name in past_names},
                **{name: {0: "batch", 2: "total"} for name in present_names},
            },
            opset_version=18,
            dynamo=False,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Export distilgpt2 with a key-value cache.")
    parser.add_argument("path", help="the ONNX file to write")
    export_model(parser.parse_args().path)
