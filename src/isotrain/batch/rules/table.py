"""The one table of rules, by operation name. What is not here is taken to mix rows."""

from __future__ import annotations

import functools

from torch import Tensor

from isotrain.batch.rules import indexing, layers, shapes
from isotrain.batch.rules.signature import (
    Call,
    Rule,
    Signature,
    across,
    all_but,
    along,
    dims_of,
    leading,
    pointwise,
    same,
    trailing,
)
from isotrain.sharding.wrapper import Function, is_pointwise, operation_name


def _extreme(call: Call) -> Signature | None:
    """`max` and `min` are elementwise if they are given a second tensor."""
    return pointwise(call) if len(call.tensors()) > 1 else along(1)(call)


def _where(call: Call) -> Signature | None:
    return pointwise(call) if len(call.args) + len(call.kwargs) > 1 else None


def _softmax(call: Call) -> Signature | None:
    # Without a dimension, torch chooses one by an old convention.
    implicit = 0 if call.x.ndim in (0, 1, 3) else 1
    return across(call, implicit if (dim := call.get(1, "dim", "axis")) is None else dim)


def _norm(call: Call) -> Signature | None:
    """A p-norm is the root of a sum."""
    order = call.get(1, "p", "ord")
    dims = dims_of(call.get(2, "dim"), call.x.ndim)
    of_matrix = call.name == "linalg_norm" and len(dims) == 2
    sums = order in (None, "fro") or not (
        of_matrix or isinstance(order, str) or not 1 <= order < float("inf")
    )
    return along(2, sums=sums)(call)


def _quantile(call: Call) -> Signature | None:
    # Several quantiles would put a new dimension in front.
    return None if isinstance(call.get(1, "q"), Tensor) else along(2)(call)


def _diagonal(call: Call) -> Signature:
    ndim = call.x.ndim
    first, second = (-2, -1) if call.name.startswith("linalg") else (0, 1)
    dims = dims_of([call.get(2, "dim1", default=first), call.get(3, "dim2", default=second)], ndim)
    labels = all_but(dims, ndim)
    return Signature([(call.x, labels)], tuple(dim for dim in labels if dim is not None))


def _windows(call: Call) -> Signature | None:
    """`Tensor.unfold` slides along one dimension. `F.unfold` takes a batch of images."""
    if (len(call.args) == 4 and not call.kwargs) or "step" in call.kwargs:
        labels = all_but([call.get(1, "dimension") % call.x.ndim], call.x.ndim)
        return Signature([(call.x, labels)], labels)
    return leading(least=4)(call)


def _spatial(call: Call) -> int:
    return int(call.name.removesuffix("_with_indices")[-2])


def _normalized(call: Call) -> int:
    # isotrain's own kernel takes the weight here.
    shape = call.get(1, "normalized_shape")
    return shape.ndim if isinstance(shape, Tensor) else len(shape)


def _each(names: str) -> str:
    return " ".join(name.format(n) for name in names.split() for n in "123")


_OF_MATRICES = """tril triu det logdet slogdet inverse cholesky linalg_det linalg_slogdet linalg_inv
    linalg_cholesky linalg_cholesky_ex linalg_eigvalsh linalg_svdvals linalg_matrix_exp matrix_exp
    istft"""
_NAMES: dict[Rule, str] = {
    same: """to cpu cuda type type_as float double half bfloat16 long int short char byte bool
        cfloat cdouble contiguous clone detach data deepcopy pin_memory resolve_conj resolve_neg
        as_tensor""",
    pointwise: """copy fill zero zeros_like ones_like empty_like full_like masked_fill rsub real
        imag conj complex polar true_divide negative absolute arccos arcsin arctan arctan2 arcsinh
        arccosh arctanh fix greater greater_equal less less_equal not_equal isclose isreal isposinf
        isneginf heaviside lshift rshift rlshift rrshift pos gelu silu mish relu6 leaky_relu elu
        selu celu softplus softsign softshrink hardshrink hardtanh hardswish hardsigmoid log_sigmoid
        tanhshrink threshold _threshold rrelu special_expit special_logit special_erf special_erfc
        special_erfinv special_exp2 special_expm1 special_log1p special_ndtr special_gammaln
        special_digamma special_xlogy special_sinc swiglu dropout alpha_dropout rand_like randn_like
        randint_like bernoulli poisson binomial normal uniform exponential cauchy geometric
        log_normal random _standard_gamma broadcast_tensors""",
    _where: "where",
    _extreme: "max min",
    along(1, sums=True): "sum mean nansum nanmean",
    lambda call: across(call, call.rest(1, "dim", "axis"), sums=True): "count_nonzero",
    lambda call: across(call, 0, sums=True): "batch_mean",
    _norm: "norm linalg_norm linalg_vector_norm",
    along(1): """std var std_mean var_mean amax amin aminmax argmax argmin any all prod median
        nanmedian logsumexp special_logsumexp cumsum cumprod cummax cummin logcumsumexp select""",
    _softmax: "softmax log_softmax softmin special_softmax special_log_softmax",
    along(1, -1): "sort argsort mode glu",
    along(1, 0): "unbind",
    along(2, -1): "topk kthvalue diff fft_fft fft_ifft fft_rfft fft_irfft",
    along(2, 1): "normalize",
    along(2, 0): "tensor_split",
    along(4, -1): "gumbel_softmax",
    along(2): "roll",
    _quantile: "quantile nanquantile",
    lambda call: across(call, call.rest(1, "dims")): "flip",
    lambda call: across(call, 1): "fliplr",
    trailing(0): "bucketize isin view_as_real",
    trailing(1): "view_as_complex multinomial _sample_dirichlet stft",
    trailing(2): _OF_MATRICES,
    trailing(2, operands=4): "scaled_dot_product_attention scaled_softmax",
    trailing(3): "pixel_shuffle pixel_unshuffle",
    trailing(_normalized): "layer_norm rms_norm",
    trailing(_spatial): _each(
        """avg_pool{}d max_pool{}d max_pool{}d_with_indices lp_pool{}d adaptive_avg_pool{}d
        adaptive_max_pool{}d adaptive_max_pool{}d_with_indices"""
    ),
    leading(): """group_norm instance_norm interpolate prelu channel_shuffle
        dropout1d dropout2d dropout3d feature_alpha_dropout""",
    leading(least=3): "fold",
    lambda call: None if call.tensors()[1:] else leading()(call): "local_response_norm",
    lambda call: Signature([(call.x, (0,))], (0,), is_local=True): "affine_grid",
    leading(operands=2): "grid_sample bilinear",
    _windows: "unfold",
    _diagonal: "diagonal linalg_diagonal",
    shapes.permute: "permute T",
    shapes.transpose: "transpose swapaxes swapdims t mT mH adjoint",
    shapes.movedim: "movedim moveaxis",
    shapes.unsqueeze: "unsqueeze",
    shapes.squeeze: "squeeze",
    shapes.flatten: "flatten ravel",
    shapes.reshape: "view view_as reshape reshape_as unflatten",
    shapes.expand: "expand expand_as broadcast_to",
    shapes.repeat: "repeat tile",
    shapes.repeat_interleave: "repeat_interleave",
    shapes.stack: "stack",
    shapes.cat: "cat concat concatenate vstack row_stack hstack column_stack",
    shapes.split: "split split_with_sizes chunk narrow",
    indexing.getitem: "getitem",
    indexing.setitem: "setitem",
    indexing.index_select: "index_select",
    indexing.index_update: "index_add index_copy index_fill",
    indexing.gather: "gather take_along_dim",
    indexing.scatter: "scatter scatter_add scatter_reduce",
    indexing.histogram: "histc bincount",
    indexing.lookup: "embedding one_hot",
    indexing.masked_select: "masked_select",
    indexing.masked_scatter: "masked_scatter",
    layers.matmul: "matmul rmatmul linalg_matmul mm bmm mv dot",
    layers.added_product: "addmm baddbmm addmv",
    layers.linear: "linear deferred_logits",
    layers.outer: "outer ger",
    layers.distances: "cdist",
    layers.compared: "cosine_similarity pairwise_distance linalg_vecdot",
    layers.einsum: "einsum",
    layers.convolution: _each("conv{}d conv_transpose{}d"),
    layers.pad: "pad",
    layers.batch_norm: "batch_norm",
    layers.recurrent: "lstm gru rnn_tanh rnn_relu",
    layers.recurrent_cell: "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell",
    layers.multi_head_attention: "multi_head_attention_forward",
    layers.routed_tokens: "route_tokens",
    layers.elementwise_loss: """mse_loss l1_loss smooth_l1_loss huber_loss kl_div poisson_nll_loss
        binary_cross_entropy binary_cross_entropy_with_logits gaussian_nll_loss soft_margin_loss
        hinge_embedding_loss margin_ranking_loss""",
    layers.class_loss: "cross_entropy nll_loss linear_cross_entropy",
    layers.row_loss: """cosine_embedding_loss triplet_margin_loss triplet_margin_with_distance_loss
        multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss""",
    layers.ctc_loss: "ctc_loss",
}
RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}


@functools.lru_cache(maxsize=4096)
def rule_for(func: Function) -> Rule | None:
    """An operation in place has the rule of its plain form."""
    name = operation_name(func).removesuffix("_")
    # Another library's operator may share a name with one of torch's, and take other arguments.
    home = getattr(func, "__module__", None) or "torch"
    if home.partition(".")[0] not in ("torch", "isotrain") or home.startswith("torch._ops"):
        return pointwise if home.endswith(".aten") and is_pointwise(name) else None
    if home == "torch" and name.endswith(("_loss", "kl_div", "_with_logits")):
        # These take their reduction as a number, unlike the functions of torch.nn.functional.
        return None
    return RULES.get(name) or (pointwise if is_pointwise(name) else None)
