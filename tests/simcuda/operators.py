"""Operators that torch calls for CUDA tensors, and that have no kernel for the CPU."""

import torch

_LIBRARY = torch.library.Library("aten", "IMPL")


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    write, keep, candidate, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + write.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    x, h = (
        _biased(from_input, input_bias).chunk(3, 1),
        _biased(from_hidden, hidden_bias).chunk(3, 1),
    )
    reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    candidate = (x[2] + reset * h[2]).tanh()
    return candidate + keep * (hidden - candidate), hidden.new_empty(0)


def install():
    # Autograd follows their operations, so the cells need no workspace and no backward kernel.
    for key in ("AutogradCUDA", "CUDA"):
        _LIBRARY.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        _LIBRARY.impl("_thnn_fused_gru_cell", _gru_cell, key)
    for name in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"):
        for overload in (name, f"{name}.Tensor"):
            _LIBRARY.impl(overload, lambda *_: False, "CUDA")
