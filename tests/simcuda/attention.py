"""CUDA's flash and memory-efficient attention, from plain products, with the real kernels' rules.

The rules are those of torch's `attention.cu`, `attention_backward.cu` and `mem_eff_attention/`.
Where a real kernel would read the wrong memory without a word, these raise. Dropout, nested tensors
and a bias's gradient are not simulated.
"""

import math

import torch
import torch.nn.functional as F

_HALVES = (torch.float16, torch.bfloat16)
_libraries = []


def install():
    """Register the kernels for simulated GPUs, and have torch say that they can be used."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_flash_attention", _flash, "CUDA")
    library.impl("_scaled_dot_product_flash_attention_backward", _flash_backward, "CUDA")
    library.impl("_scaled_dot_product_efficient_attention", _efficient, "CUDA")
    library.impl("_scaled_dot_product_efficient_attention_backward", _efficient_backward, "CUDA")
    # A library takes its kernels along when it is collected.
    _libraries.append(library)
    torch.backends.cuda.can_use_flash_attention = _can_use_flash
    torch.backends.cuda.can_use_efficient_attention = _can_use_efficient


def _can_use_flash(call, debug=False):
    fits = call.query.dtype in _HALVES and call.query.size(-1) == call.value.size(-1) <= 256
    return torch.backends.cuda.flash_sdp_enabled() and fits and call.attn_mask is None


def _can_use_efficient(call, debug=False):
    fits = call.query.dtype in (*_HALVES, torch.float32) and not any(
        tensor.size(-1) * tensor.itemsize % 16 for tensor in (call.query, call.value)
    )
    return torch.backends.cuda.mem_efficient_sdp_enabled() and fits


def _require(condition, rule):
    if not condition:
        raise RuntimeError(f"Simulated attention kernel: {rule}.")


def _check_aligned(tensor, name):
    _require(tensor.is_cuda and tensor.ndim == 4, f"{name} must be on a GPU, with four dimensions")
    _require(tensor.stride(3) == 1, f"the last dimension of {name} must be contiguous")
    steps = [tensor.stride(dim) for dim in range(3) if tensor.size(dim) > 1]
    in_bytes = [count * tensor.itemsize for count in (*steps, tensor.storage_offset())]
    _require(not any(count % 16 for count in in_bytes), f"{name} must be aligned to 16 bytes")


def _check_operands(query, key, value, dropout):
    _require(not dropout, "dropout is not simulated")
    for tensor, name in ((query, "query"), (key, "key"), (value, "value")):
        _check_aligned(tensor, name)
        _require(tensor.dtype == query.dtype, "the operands must have one dtype")
        _require(tensor.numel() and len(tensor) == len(query), "the operands must have one batch")
    _require(key.shape[:3] == value.shape[:3], "keys and values must pair up")
    _require(key.size(3) == query.size(3), "queries and keys must have one width")


def _check_flash(query, key, value, dropout, causal):
    _check_operands(query, key, value, dropout)
    _require(query.dtype in _HALVES, "flash attention takes half precision only")
    _require(value.size(3) == query.size(3) <= 256, "flash attention takes one width, up to 256")
    _require(query.size(3) % 8 == 0, "the width must be a multiple of 8")
    _require(query.size(1) % key.size(1) == 0, "the key heads must divide the query heads")
    # It aligns the triangle to the last key, where torch's definition aligns it to the first.
    _require(not causal or query.size(2) == key.size(2), "causal flash attention must be square")


def _check_efficient(query, key, value, bias, dropout):
    _check_operands(query, key, value, dropout)
    _require(query.dtype != torch.float64, "there is no kernel for float64")
    _require(query.size(1) == key.size(1), "each query head needs a key head of its own")
    if bias is not None:
        _check_aligned(bias, "the bias")
        _require(bias.dtype == query.dtype, "the bias must have the query's dtype")
        _require(bias.shape == (*query.shape[:3], key.size(2)), "the bias is not broadcast")


def _widened(query, key, value):
    group = query.size(1) // key.size(1)
    return query.float(), *(tensor.float().repeat_interleave(group, 1) for tensor in (key, value))


def _scores(query, key, bias, causal, scale):
    scores = query @ key.mT * scale + (0 if bias is None else bias.float())
    ahead = scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(ahead, -math.inf) if causal else scores


def _positions_first(tensor, dtype):
    return tensor.transpose(1, 2).to(dtype).contiguous().transpose(1, 2)


def _forward(operands, bias, causal, scale):
    with torch.autocast("cuda", enabled=False):
        query, key, value = _widened(*operands)
        scores = _scores(query, key, bias, causal, scale or query.size(3) ** -0.5)
        # The kernels work in powers of two, which takes the lowest float32 to minus infinity.
        scores = scores.masked_fill((scores * math.log2(math.e)).isneginf(), -math.inf)
        logsumexp = scores.logsumexp(-1).nan_to_num(math.nan, neginf=0)
        output = (scores - logsumexp.unsqueeze(-1)).exp() @ value
    return _positions_first(output, operands[0].dtype), logsumexp


def _backward(gradient, operands, bias, output, logsumexp, causal, scale):
    dtype, heads = operands[0].dtype, operands[1].size(1)
    _require(gradient.dtype == output.dtype == dtype, "the output must have the query's dtype")
    _require(gradient.shape == output.shape, "the gradient must have the output's shape")
    _require(logsumexp.dtype == torch.float32, "the logsumexp must be float32")
    with torch.autocast("cuda", enabled=False):
        (query, key, value), gradient = _widened(*operands), gradient.float()
        scale = scale or query.size(3) ** -0.5
        weights = (_scores(query, key, bias, causal, scale) - logsumexp.unsqueeze(-1)).exp()
        mean = (gradient * output.float()).sum(-1, keepdim=True)
        of_scores = weights * (gradient @ value.mT - mean) * scale
        shared = of_scores.mT @ query, weights.mT @ gradient
        results = of_scores @ key, *(tensor.unflatten(1, (heads, -1)).sum(2) for tensor in shared)
    return [_positions_first(result, dtype) for result in results]


def _flash(query, key, value, dropout=0.0, causal=False, debug=False, *, scale=None):
    _check_flash(query, key, value, dropout, causal)
    results = _forward((query, key, value), None, causal, scale)
    seed = [query.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ())]
    # The two tensors of lengths are for nested tensors, and the last is for debugging.
    unused = [query.new_empty(0) for _ in range(3)]
    return *results, *unused[:2], query.size(2), key.size(2), *seed, unused[2]


def _flash_backward(gradient, query, key, value, output, logsumexp, *rest, scale=None):
    *_, dropout, causal, _, _ = rest
    _check_flash(query, key, value, dropout, causal)
    is_dense = logsumexp.shape == query.shape[:3] and logsumexp.is_contiguous()
    _require(is_dense, "the logsumexp must be contiguous, with one number for each query")
    return tuple(_backward(gradient, (query, key, value), None, output, logsumexp, causal, scale))


def _efficient(query, key, value, bias, with_logsumexp, dropout=0.0, causal=False, *, scale=None):
    _check_efficient(query, key, value, bias, dropout)
    output, logsumexp = _forward((query, key, value), bias, causal, scale)
    logsumexp = F.pad(logsumexp, (0, -query.size(2) % 32), value=math.inf)
    seed = [torch.empty((), dtype=torch.int64, device="cpu") for _ in range(2)]
    return output, logsumexp if with_logsumexp else logsumexp[..., :0], *seed


def _efficient_backward(gradient, query, key, value, bias, output, logsumexp, *rest, scale=None):
    _, _, dropout, wanted, causal = (*rest, False)[:5]
    _check_efficient(query, key, value, bias, dropout)
    _require(not wanted[3], "a bias's gradient is not simulated")
    length = query.size(2)
    is_padded = logsumexp.shape == (*query.shape[:2], length + -length % 32)
    _require(is_padded and logsumexp.is_contiguous(), "the logsumexp must be padded to 32")
    # Not with `all`, whose result a test would count as the host waiting for the device.
    poison = torch.where(logsumexp[..., length:].isposinf(), 0, math.nan).sum(-1, keepdim=True)
    between = output.size(1) * output.size(3)
    _require(length == 1 or output.stride(2) == between, "the output must have positions first")
    logsumexp = logsumexp[..., :length] + poison
    return *_backward(gradient, (query, key, value), bias, output, logsumexp, causal, scale), None
