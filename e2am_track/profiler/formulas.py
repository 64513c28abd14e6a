"""FLOPs of torch's matrix, convolution and attention operators, at 2 for each multiply-accumulate.

A fused kernel is charged what the same mathematics costs unfused, so a count does not depend on the device: the whole
attention square, and only the gradients that something needs.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch

Formula = Callable[[Sequence[Any], Any], tuple[int, int]]  # arguments and result -> FLOPs and operand width
FORMULAS: dict[str, Formula] = {}


def formula(*names: str) -> Callable[[Formula], Formula]:
    def register(function: Formula) -> Formula:
        FORMULAS.update({name if "::" in name else f"aten::{name}": function for name in names})
        return function

    return register


def width(*operands: torch.Tensor) -> int:
    """Bits of the narrowest operand."""
    return min(4 if "float4" in str(operand.dtype) else 8 * operand.element_size() for operand in operands)


def _product(left: torch.Tensor, right: torch.Tensor) -> tuple[int, int]:
    columns = right.shape[-1] if right.ndim > 1 else 1
    if left.layout != torch.strided and not left.is_nested:
        return 2 * left._nnz() * columns, width(left, right)
    if right.layout != torch.strided and not right.is_nested:
        return 2 * right._nnz() * left.shape[-2], width(left, right)
    return 2 * left.numel() * columns, width(left, right)


formula("mm", "bmm", "mv", "dot", "vdot", "_int_mm", "_scaled_mm", "_scaled_mm_v2", "hspmm")(
    lambda args, out: _product(args[0], args[1])
)
formula(
    *("addmm", "addmm_", "baddbmm", "baddbmm_", "addbmm", "addbmm_", "addmv", "addmv_"),
    *("_addmm_activation", "_sparse_addmm"),
)(lambda args, out: _product(args[1], args[2]))
formula("addr", "addr_")(lambda args, out: (2 * out.numel(), width(args[1], args[2])))
formula("linear", "mkldnn_linear", "_weight_int8pack_mm", "mkl::_mkl_linear", "mkldnn::_linear_pointwise")(
    lambda args, out: (2 * out.numel() * args[0].size(-1), width(args[0], args[1]))
)
formula(
    *("_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu", "_weight_int4pack_mm_with_scales_and_zeros"),
    *("_dyn_quant_matmul_4bit", "bitsandbytes::gemv_4bit"),
)(lambda args, out: (2 * out.numel() * args[0].size(-1), 4))
formula(
    *(f"quantized::linear{fused}" for fused in ("", "_relu", "_leaky_relu", "_tanh", "_dynamic", "_relu_dynamic")),
    *("quantized::matmul", "onednn::qlinear_pointwise", "bitsandbytes::int8_linear_matmul"),
    "bitsandbytes::int8_scaled_mm",
)(lambda args, out: (2 * out.numel() * args[0].size(-1), 8))
formula("quantized::linear_dynamic_fp16", "quantized::linear_relu_dynamic_fp16")(
    lambda args, out: (2 * out.numel() * args[0].size(-1), 16)
)
formula("_euclidean_dist", "_cdist_forward")(lambda args, out: (2 * out.numel() * args[0].size(-1), width(args[0])))


@formula("linear_backward")
def _linear_backward(args: Sequence[Any], out: Any) -> tuple[int, int]:
    data, gradient, weight, wanted = args[:4]
    return 2 * gradient.numel() * data.size(-1) * sum(wanted[:2]), width(data, weight)


@formula("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2", "transformers::grouped_mm_fallback")
def _grouped_product(args: Sequence[Any], out: Any) -> tuple[int, int]:
    left, right = args[:2]
    rows = left.shape[-2:].numel() if right.ndim == 2 else left.numel()  # a flat right side is split among the groups
    return 2 * rows * right.shape[-1], width(left, right)


@formula("_trilinear")
def _trilinear(args: Sequence[Any], out: Any) -> tuple[int, int]:
    """nn.Bilinear and each of its gradients: one product over every index, and one without the first operand's."""
    shapes = []
    for operand, added in zip(args[:3], args[3:6], strict=True):
        shapes.append(list(operand.shape))
        for axis in sorted(added):
            shapes[-1].insert(axis, 1)
    sizes = [max(sizes) for sizes in zip(*shapes, strict=True)]
    early = [axis for axis in args[6] if axis in args[5]]
    rest = prod(size for axis, size in enumerate(sizes) if axis not in early)
    return 2 * (prod(map(max, shapes[0], shapes[1])) + rest), width(*args[:3])


def _convolution(data: torch.Tensor, weight: torch.Tensor, result: torch.Tensor, transposed: bool) -> int:
    return 2 * (data if transposed else result).numel() * prod(weight.shape[1:])


formula("convolution", "_convolution", "convolution_overrideable")(
    lambda args, out: (_convolution(args[0], args[1], out, args[6]), width(args[0], args[1]))
)
formula(
    *("cudnn_convolution", "cudnn_convolution_relu", "cudnn_convolution_add_relu", "miopen_convolution"),
    *("mkldnn_convolution", "_slow_conv2d_forward", "_mps_convolution", "mkldnn::_convolution_pointwise"),
)(lambda args, out: (_convolution(args[0], args[1], out, False), width(args[0], args[1])))
formula("conv_tbc")(lambda args, out: (2 * out.numel() * prod(args[1].shape[:2]), width(args[0], args[1])))


@formula("convolution_backward")
def _convolution_backward(args: Sequence[Any], out: Any) -> tuple[int, int]:
    gradient, data, weight = args[:3]
    return _convolution(data, weight, gradient, args[7]) * sum(args[10][:2]), width(data, weight)


@formula(
    *(f"quantized::conv{rank}d{fused}" for rank in "123" for fused in ("", "_relu", "_dynamic")),
    *(f"quantized::conv_transpose{rank}d{fused}" for rank in "123" for fused in ("", "_dynamic")),
)
def _quantised_convolution(args: Sequence[Any], out: Any) -> tuple[int, int]:
    return _convolution(args[0], args[1].weight(), out, args[1].transpose()), 8


def _attention_products(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> tuple[int, int]:
    """FLOPs of the scores and of the weighted values, for operands shaped (..., length, features)."""
    if query.is_nested:
        pairs = [_attention_products(*each) for each in zip(query.unbind(), key.unbind(), value.unbind(), strict=True)]
        return sum(scores for scores, _ in pairs), sum(values for _, values in pairs)
    cells = 2 * prod(query.shape[:-1]) * key.shape[-2]
    return cells * query.shape[-1], cells * value.shape[-1]


def _attention(args: Sequence[Any], out: Any) -> tuple[int, int]:
    return sum(_attention_products(*args[:3])), width(*args[:3])


def _attention_backward(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> tuple[int, int]:
    scores, values = _attention_products(query, key, value)
    for_query, for_key, for_value = needed(query, key, value)
    return scores * (for_query + for_key) + values * (for_value + (for_query or for_key)), width(query, key, value)


def needed(*saved: torch.Tensor) -> list[bool]:
    """Which operands need a gradient. A compiled backward pass has lost that knowledge, and all are assumed to."""
    flags = [operand.requires_grad for operand in saved]
    return flags if any(flags) else [True] * len(flags)


_KERNELS = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
_FUSED = [f"_scaled_dot_product_{kernel}" for kernel in (*_KERNELS, "fused_attention_overrideable")]
formula(*_FUSED, "_scaled_dot_product_attention_math_for_mps", "higher_order::flex_attention")(_attention)
formula(*(f"{name}_backward" for name in _FUSED))(lambda args, out: _attention_backward(*args[1:4]))
formula("higher_order::flex_attention_backward")(lambda args, out: _attention_backward(*args[:3]))


def _heads_first(operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [operand.transpose(1, 2) for operand in operands]


formula("flash_attn::_flash_attn_forward")(lambda args, out: _attention(_heads_first(args[:3]), out))
formula("flash_attn::_flash_attn_backward")(lambda args, out: _attention_backward(*_heads_first(args[1:4])))


def _lengths(sequences: torch.Tensor) -> list[int]:
    if sequences.is_nested:
        return sequences._nested_tensor_size()[:, 0].tolist()
    return [sequences.shape[1]] * sequences.shape[0]


def _multi_head(queries: list[int], keys: list[int], features: int) -> int:
    cells = sum(rows * columns for rows, columns in zip(queries, keys, strict=True))
    return 4 * features * features * (sum(queries) + sum(keys)) + 4 * cells * features


formula("_native_multi_head_attention")(
    lambda args, out: (_multi_head(_lengths(args[0]), _lengths(args[1]), args[3]), width(args[0], args[5]))
)


@formula("_transformer_encoder_layer_fwd")
def _encoder_layer(args: Sequence[Any], out: Any) -> tuple[int, int]:
    lengths = _lengths(args[0])
    feed_forward = 2 * sum(lengths) * (args[14].numel() + args[16].numel())
    return _multi_head(lengths, lengths, args[1]) + feed_forward, width(args[0], args[3])


def _rows(data: torch.Tensor) -> int:
    return prod(data.shape[:-1])


def _recurrent(data: torch.Tensor, weights: Sequence[torch.Tensor]) -> tuple[int, int]:
    """Every matrix of a recurrent network meets every position once."""
    return 2 * _rows(data) * sum(weight.numel() for weight in weights if weight.ndim == 2), width(data, weights[0])


def _recurrent_backward(
    data: torch.Tensor, weights: Sequence[torch.Tensor], state: torch.Tensor, layers: int, directions: int
) -> tuple[int, int]:
    matrices = [weight for weight in weights if weight.ndim == 2]
    per_cell, rows, flops = len(matrices) // (layers * directions), _rows(data), 0
    for_data, for_state, *for_matrices = needed(data, state, *matrices)
    for index, (matrix, trains) in enumerate(zip(matrices, for_matrices, strict=True)):
        if index % per_cell == 0:  # reads the layer's input
            passed_on = rows * (for_data or index >= per_cell * directions)
        elif index % per_cell == 1:  # reads the previous state, which at the first position is the initial one
            passed_on = rows - (0 if for_state else state.shape[-2])
        else:  # an LSTM's projection
            passed_on = rows
        flops += 2 * matrix.numel() * (rows * trains + passed_on)
    return flops, width(data, matrices[0])


formula("mkldnn_rnn_layer")(lambda args, out: _recurrent(args[0], args[1:3]))
formula("mkldnn_rnn_layer_backward")(lambda args, out: _recurrent_backward(args[0], args[1:3], args[5], 1, 1))
formula("_cudnn_rnn", "miopen_rnn")(lambda args, out: _recurrent(args[0], args[1]))
formula("_cudnn_rnn_backward")(lambda args, out: _recurrent_backward(args[0], args[1], args[4], args[13], 1 + args[17]))
formula("miopen_rnn_backward")(lambda args, out: _recurrent_backward(args[0], args[1], args[4], args[12], 1 + args[16]))
formula("_lstm_mps")(lambda args, out: _recurrent(args[0], args[2]))
formula("lstm_mps_backward")(
    lambda args, out: _recurrent_backward(args[5], args[8], args[7][0], args[10], 1 + args[13])
)
