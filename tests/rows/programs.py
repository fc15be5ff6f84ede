"""Random programs over a batch, written from torch's own list of its operators.

An operator is tried with random arguments, and the line is kept if plain PyTorch can run it.
Nothing here knows which operators isotrain has rules for.
"""

import functools
import random
import re
import warnings
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

_MODULES = {"torch": torch, "F": F, "torch.linalg": torch.linalg, "torch.special": torch.special}
_MODULES |= {"torch.fft": torch.fft, "torch.Tensor": torch.Tensor}
# These crash the process on arguments that make no sense, read memory that was never written,
# depend on the memory's layout, or are not arithmetic.
_LEFT_OUT = re.compile(
    r"^_|empty|^new$|resize|set_|strided|quant(?!ile)|fbgemm|cudnn|miopen|mkldnn|sparse|native_"
    r"|batch_norm_|lu_|ldl|cell|lstm|gru|rnn|backward|grad|hook|share_|unpool|embedding_bag|q_"
    r"|unsafe|segment|lstsq|nested|eig|svd|lobpcg|pca|qr|storage|module_load|ctc|hsmm|spaddmm"
)
# What real code is mostly made of, so that programs get further than their first line.
COMMON = """a + b; a * b; a - b; a / (b.abs() + 1); a.tanh(); a.square(); a @ b; a @ w; a * v;
a > 0; a.double(); a.T; a.mT; a.detach(); a.data; a.sum(D); a.mean(D); a.mean(); a.sum();
a.mean(D, keepdim=True); a.softmax(D); a.transpose(D, D); a.flatten(D); a.flatten(0, 1);
a.unsqueeze(D); a.squeeze(); a[I]; a[: len(x)]; a[len(x) :]; a[I, I]; a[..., I]; a[b]; a[:, b];
a[m]; a[a > 0]; a.view(-1); a.reshape(-1, N); a.reshape(N, -1); a.reshape(len(x), -1);
a.reshape(len(a), N, -1); a / len(x); a.reshape(N, len(x), -1); a.expand(N, *a.shape);
torch.cat([a, b], D); torch.stack([a, b], D); a.chunk(2, D)[K]; a.split(len(x))[K];
a.unbind(D)[K]; torch.where(a > 0, a, b); a[torch.arange(len(a)), y]; a.gather(D, b.long() % 2);
a + torch.arange(a.shape[-1]); torch.arange(len(a)); torch.ones(len(x), N); torch.eye(len(a));
a.new_ones(a.shape).tril(); a.new_ones(a.shape).cumsum(D); F.cross_entropy(a, y);
F.mse_loss(a, b); F.one_hot(y, 3); torch.einsum(E, a, b); a.index_select(D, b);
a[b.nonzero()[:, 0]]; a[torch.where(m)]; a.repeat(N, 1); a.repeat_interleave(2, D);
assigned(a, I, b); assigned(a, m, 0); added_through_a_view(a, I, b); a.clone().add_(b);
torch.zeros(a.shape).double().add_(b); a.masked_select(a > 0);
a.masked_scatter(a > 0, a[a > 0] * 2)"""
# Rows that leave torch, which only the global view can follow.
THROUGH_PYTHON = """a * b.sum().item(); a / len(b); a * b.numel(); a + float(b.double().mean());
torch.tensor(a.tolist()); torch.from_numpy(a.detach().numpy().cumsum(0)); a[: len(a) // 2];
a[np.random.RandomState(0).permutation(len(a))]; a if b.flatten()[-1] > 0 else -a;
torch.stack([row * i for i, row in enumerate(a)]); sum(a); a * np.asarray(b.detach()).std().item();
a[range(len(a)), y % 2]; a[m.numpy()]; a.view(a.shape[0] * a.shape[1], -1); a * len(str(y));
a[:, : int(y.max()) + 1]; a[m.tolist()]; a * len(a[a > 0]); a[y.tolist()]"""
ARGUMENTS = """a; a; a, b; a, b; a, D; a, D; a, dim=D; a, D, True; a, dim=D, keepdim=True;
a, D, D; a, N; a, N, D; a, 0.5; a, b, b; a, b, D; a, D, b; a, D, b, b; [a, b]; [a, b], D; a, [D];
a, [D, D]; a, [N, N]; a, y; a, w; a, w, v; a, v; a, m; a, m, 0.5; a, D, N, N; a, b, reduction=R;
a, y, reduction=R; a, b, y; a, N, N"""
_CHOICES = {
    "D": ["0", "0", "1", "1", "2", "-1", "-2"],
    "N": ["1", "2", "3", "3", "6"],
    "K": ["0", "1", "-1"],
    "I": ["0", "-1", ":", ":", ":1", "1:", "::2", "None", "[0, 1]"],
    "R": ["'none'", "'sum'", "'mean'"],
    "E": ["'ij,ij->i'", "'ij,kj->ik'", "'ij,ik->jk'", "'...i,...i'", "'ijk,ijl->ikl'", "'i,j->j'"],
}
_ENDS = ["a.mean()", "a.sum()", "a.square().mean()", "a.sin().sum()", "a.norm()"]
INPUTS = ("x", "y", "m", "w", "v", "h", "z")


class Program(NamedTuple):
    seed: int
    rows: int
    source: str
    # Plain PyTorch's loss and gradients.
    expected: list


def assigned(a, index, b):
    (a := a.clone())[index] = b
    return a


def added_through_a_view(a, index, b):
    (a := a.clone())[index].add_(b)
    return a


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        noise = torch.Generator().manual_seed(0)
        self.w = torch.nn.Parameter(torch.randn(3, 3, generator=noise, dtype=torch.float64))
        self.v = torch.nn.Parameter(torch.randn(3, generator=noise, dtype=torch.float64))

    def forward(self, x):
        return (h := (x @ self.w + self.v).tanh()), h.mean(1)


def batch(rows):
    """Its sizes of 2 and 3 are those of the ranks' shards, so that sizes prove nothing."""
    noise = torch.Generator().manual_seed(rows)
    x = torch.randn(rows, 2, 3, generator=noise, dtype=torch.float64)
    return x, torch.randint(3, (rows,), generator=noise), torch.arange(rows) % 3 != 1


def variables(model, batch):
    values = dict(zip(INPUTS, (*batch, model.w, model.v, *model(batch[0])), strict=True))
    helpers = {"assigned": assigned, "added_through_a_view": added_through_a_view}
    return {**values, **helpers, "torch": torch, "F": F, "np": np}


def run(program, model, batch):
    """The program's loss. It has a file name of its own, since a line warns only once."""
    names = variables(model, batch)
    exec(compile(program.source, f"program_{program.seed}.py", "exec"), names)
    return names["loss"]


@functools.cache
def operators():
    overridable = {f for some in torch.overrides.get_overridable_functions().values() for f in some}
    return [
        f"{prefix}.{name}"
        for prefix, module in _MODULES.items()
        for name in sorted(dir(module))
        if not _LEFT_OUT.search(name) and callable(f := getattr(module, name)) and f in overridable
    ]


def listed(text):
    return " ".join(text.split()).split("; ")


def filled(template, tensors, choose):
    """Each capital letter becomes a number or an index, and `a` and `b` become variables."""
    a, b = tensors[-1] if choose.random() < 0.7 else choose.choice(tensors), choose.choice(tensors)
    text = re.sub(
        r"(?<![\w.'])[DNKIRE](?![\w.])", lambda m: choose.choice(_CHOICES[m[0]]), template
    )
    return re.sub(r"(?<![\w.'])[ab]\b", lambda m: a if m[0] == "a" else b, text)


def _templates(choose, in_python):
    if in_python and choose.random() < 0.25:
        return [choose.choice(listed(THROUGH_PYTHON))] * 4
    if choose.random() < 0.5:
        return [choose.choice(listed(COMMON))] * 4
    name = choose.choice(operators())
    copy = ".clone()" * name.endswith("_")
    some = choose.sample(listed(ARGUMENTS), 12)
    return [f"{name}({each.replace('a', 'a' + copy, 1)})" for each in some]


def _evaluated(expression, names):
    """The expression and its value, if that is a small tensor and involves no random number."""
    state = torch.get_rng_state()
    try:
        value = eval(expression, names)
        if isinstance(value, tuple | list):
            expression, value = f"{expression}[0]", value[0]
        if value.is_complex():
            expression, value = f"{expression}.real", value.real
        is_usable = 0 < value.numel() < 2000 and bool(value.double().abs().max() < 1e6)
    except Exception:
        return None
    return (expression, value) if is_usable and state.equal(torch.get_rng_state()) else None


def _attempt(choose, seed, in_python):
    rows, model, lines, tensors = choose.choice([3, 4, 5, 6]), Model(), [], [*"xymhz"]
    names, length = variables(model, batch(rows)), choose.randint(1, 5)
    while len(lines) < length:
        tries = (
            _evaluated(filled(t, tensors, choose), names) for t in _templates(choose, in_python)
        )
        if found := next(filter(None, tries), None):
            tensors.append(name := f"t{len(lines)}")
            lines.append(f"{name} = {found[0]}")
            names[name] = found[1]
    end = choose.choice(_ENDS).replace("a.", f"{tensors[-1]}.double().", 1)
    return with_reference(seed, rows, "\n".join([*lines, f"loss = {end} * z.square().mean()"]))


def with_reference(seed, rows, source):
    program, model = Program(seed, rows, source, []), Model()
    (loss := run(program, model, batch(rows))).backward()
    return program._replace(expected=[loss.detach(), model.w.grad, model.v.grad])


def generate(seed, in_python=False):
    choose = random.Random(seed)
    with warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")
        while True:
            try:
                program = _attempt(choose, seed, in_python)
            except (RuntimeError, IndexError):
                # An operator without a derivative, or whose derivative cannot take these arguments.
                continue
            if all(value.abs().max() < 1e6 for value in program.expected):
                return program
