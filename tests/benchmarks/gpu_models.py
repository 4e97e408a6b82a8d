"""Exports randomly initialized models for the GPU benchmark, so that it needs no network.

python -m tests.benchmarks.gpu_models DIRECTORY NAME
"""

import sys
from pathlib import Path

import torch
from torch import nn

LAYER_COUNT, HEAD_COUNT, HEAD_WIDTH, VOCABULARY_SIZE = 12, 12, 64, 50257
"""The decoder has the dimensions of GPT-2."""
_WIDTH = HEAD_COUNT * HEAD_WIDTH
_ENCODER_CONFIGS = {
    "minilm": {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536},
    "bert": {},
}


class Encoder(nn.Module):
    """BERT with mean pooling."""

    def __init__(self, **config):
        from transformers import BertConfig, BertModel

        super().__init__()
        self.bert = BertModel(BertConfig(attn_implementation="eager", **config), False)

    def forward(self, input_ids, attention_mask):
        mask = attention_mask.float()
        hidden = self.bert.embeddings(input_ids, torch.zeros_like(input_ids))
        hidden = self.bert.encoder(hidden, attention_mask=(mask[:, None, None] - 1) * 1e9)[0]
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class DecoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project_in = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.project_out = nn.Linear(_WIDTH, _WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, 4 * _WIDTH),
            nn.GELU(),
            nn.Linear(4 * _WIDTH, _WIDTH),
        )

    def forward(self, hidden, past_key, past_value):
        heads = self.project_in(hidden).reshape(-1, 3 * HEAD_COUNT, 1, HEAD_WIDTH)
        query, key, value = heads.split(HEAD_COUNT, 1)
        key, value = torch.cat([past_key, key], 2), torch.cat([past_value, value], 2)
        weights = (query @ key.transpose(2, 3) / HEAD_WIDTH**0.5).softmax(-1)
        hidden = hidden + self.project_out((weights @ value).reshape(-1, _WIDTH))
        return hidden + self.mlp(hidden), key, value


class Decoder(nn.Module):
    """One greedy decoding step."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY_SIZE, _WIDTH)
        self.layers = nn.ModuleList(DecoderLayer() for _ in range(LAYER_COUNT))
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, VOCABULARY_SIZE))

    def forward(self, token, *pasts):
        hidden, presents = self.embedding(token), []
        for index, layer in enumerate(self.layers):
            hidden, *present = layer(hidden, *pasts[2 * index : 2 * index + 2])
            presents += present
        return self.head(hidden).argmax(-1), *presents


def export_model(name, path):
    torch.manual_seed(0)
    if name == "resnet":
        from torchvision.models import resnet50

        model, inputs = resnet50(), {"image": torch.randn(2, 3, 224, 224)}
        input_axes, output_axes = {"image": {0: "batch"}}, {"logits": {0: "batch"}}
    elif name == "decoder":
        model, indices = Decoder(), range(2 * LAYER_COUNT)
        pasts = {f"past_{i}": torch.randn(2, HEAD_COUNT, 3, HEAD_WIDTH) for i in indices}
        inputs = {"token": torch.tensor([1, 2]), **pasts}
        input_axes = {"token": {0: "batch"}, **{past: {0: "batch", 2: "past"} for past in pasts}}
        presents = {f"present_{i}": {0: "batch", 2: "total"} for i in indices}
        output_axes = {"next_token": {0: "batch"}, **presents}
    else:
        model = Encoder(**_ENCODER_CONFIGS[name])
        inputs = {key: torch.ones(2, 9).long() for key in ("input_ids", "attention_mask")}
        input_axes = {key: {0: "batch", 1: "length"} for key in inputs}
        output_axes = {"embedding": {0: "batch"}}
    torch.onnx.export(
        model.eval(),
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        output_names=list(output_axes),
        dynamic_axes=input_axes | output_axes,
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    export_model(sys.argv[2], Path(sys.argv[1], f"{sys.argv[2]}.onnx"))
