"""Rules for the fused operators of transformers, which take each entry of the first axis alone."""

from engine.analysis.rows.sizes import Size, create_unique_symbol, floor_divide
from engine.analysis.rows.step import (
    ALL_OPERANDS,
    Result,
    Step,
    register_contrib_rule,
    register_rule,
)
from engine.analysis.rows.values import Dim, Shape, get_length


def _check_bias(step: Step, index: int, batch: Dim, rank: int = 4) -> None:
    """An operand that is broadcast to a shape that starts with the batch, such as a mask."""
    if step.has_operand(index):
        shape = (*[1] * rank, *step.get_shape(index))[-rank:]
        step.require_non_row_dims(*shape[1:])
        if shape[0] != 1:
            step.unify_dims(batch, shape[0])


def _check_padding_mask(step: Step, index: int, batch: Dim) -> None:
    """Vectors longer than the batch, and masks of rank 4, are layouts that have no rule."""
    if step.has_operand(index):
        if len(step.get_shape(index)) > 3:
            step.refuse("has no rule for a mask of this rank")
        step.unify_dims(batch, step.get_batch_dim((index,)))


def _get_head_dims(step: Step, index: int, heads: str) -> tuple[Size, Size, Size]:
    """The head count, length and head size of a tensor whose heads are split or packed."""
    dims = step.require_non_row_dims(*step.get_shape(index)[1:])
    if len(dims) == 3:
        return dims[0], dims[1], dims[2]
    size, width = dims
    return step.get_attribute(heads), size, floor_divide(width, step.get_attribute(heads))


def _infer_attention_shapes(
    step: Step, batch: Dim, past: int, query_heads: str, key_heads: str
) -> list[Shape]:
    heads, queries, _ = _get_head_dims(step, 0, query_heads)
    groups, keys, key_size = _get_head_dims(step, 1, key_heads)
    value_size = _get_head_dims(step, 2, key_heads)[2]
    if step.has_operand(past):
        keys += get_length(step.get_shape(past, rank=4)[2])
    split = len(step.get_shape(0)) == 4
    return [
        (batch, heads, queries, value_size) if split else (batch, queries, heads * value_size),
        (batch, groups, keys, key_size),
        (batch, groups, keys, value_size),
    ]


@register_rule("Attention", rows=range(7))
def infer_attention(step: Step) -> Result:
    batch = step.get_batch_dim((0, 1, 2, 4, 5, 6))
    _check_bias(step, 3, batch)
    return _infer_attention_shapes(step, batch, 4, "q_num_heads", "kv_num_heads")


@register_contrib_rule("MultiHeadAttention", rows=(0, 1, 2, 4, 5, 6, 7))
def infer_multi_head_attention(step: Step) -> Result:
    if step.list_operands(range(8, 16)):
        step.refuse("has no rule for a shared cache buffer")
    step.get_shape(0, rank=3)
    batch = step.get_batch_dim((0, 1, 2, 6, 7))
    _check_padding_mask(step, 4, batch)
    _check_bias(step, 5, batch)
    return _infer_attention_shapes(step, batch, 6, "num_heads", "num_heads")


@register_contrib_rule("Attention", rows=(0, 3, 5))
def infer_packed_attention(step: Step) -> Result:
    if step.has_operand(4):
        step.refuse("has no rule for a cache")
    batch = step.get_batch_dim()
    _check_padding_mask(step, 3, batch)
    _check_bias(step, 5, batch)
    widths = step.get_attribute("qkv_hidden_sizes")
    width = widths[2] if widths else floor_divide(get_length(step.get_shape(1, rank=2)[1]), 3)
    shapes: list[Shape] = [(batch, step.get_shape(0, rank=3)[1], width)]
    return shapes


@register_contrib_rule("GroupQueryAttention", rows=range(6))
def infer_group_query_attention(step: Step) -> Result:
    """Operand 5 is each row's last position, and operand 6 the total length of all rows."""
    if step.list_operands(ALL_OPERANDS[9:]) or step.get_attribute("sliding_window_cache", 0):
        step.refuse("has no rule for position ids, a bias, a sink or a sliding cache")
    batch = step.get_batch_dim(range(6))
    _, query_count, width = step.get_shape(0, rank=3)
    head_count, group_count = step.get_attribute("num_heads"), step.get_attribute("kv_num_heads")
    packed_head_count = head_count if step.has_operand(1) else head_count + 2 * group_count
    head_size = floor_divide(get_length(width), packed_head_count)
    cache = (batch, group_count, create_unique_symbol(), head_size)
    shapes: list[Shape] = [(batch, query_count, head_count * head_size), cache, cache]
    return shapes


@register_contrib_rule("EmbedLayerNormalization", rows=(0, 1, 7, 8))
def infer_embedding(step: Step) -> Result:
    batch = step.get_batch_dim((0, 1, 7))
    _check_bias(step, 8, batch, rank=2)
    shape = (batch, step.get_shape(0, rank=2)[1], step.get_shape(2, rank=2)[1])
    return [shape, (batch,), shape]


@register_rule("RotaryEmbedding", rows=range(4))
def infer_rotary_embedding(step: Step) -> Shape:
    if step.has_operand(3):
        step.require_non_row_dims(*step.get_shape(1), *step.get_shape(2))
    step.get_batch_dim((0, 3) if step.has_operand(3) else (0, 1, 2))
    return step.get_shape()


@register_contrib_rule("RotaryEmbedding", rows=(0, 1))
def infer_contrib_rotary_embedding(step: Step) -> Shape:
    has_scalar_offset = step.get_shape(1) in ((), (1,))
    if not has_scalar_offset:
        step.get_shape(1, rank=2)
    step.get_batch_dim((0,) if has_scalar_offset else (0, 1))
    return step.get_shape()
