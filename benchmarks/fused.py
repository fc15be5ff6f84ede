"""Time each fused kernel, forward and backward, against the same thing in single operations.

    python benchmarks/fused.py [NAME ...] [--rounds 15] [--no-compile]

The forms take turns on one thread in float32, or in bf16 on a GPU if there is one. "Generated" is
what `torch.compile` makes of the single operations, as it does under `compile=True`.
"""

import argparse
import math
import os
import statistics
import time

# NumPy's BLAS reads this when it is imported.
os.environ["OMP_NUM_THREADS"] = "1"

import torch
import torch.nn.functional as F

from isotrain import kernels
from isotrain.parallel.data.clipping import clip_norm

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.float32 if DEVICE.type == "cpu" else torch.bfloat16
TOKENS, WIDTH, HIDDEN, WORDS, HEADS, LENGTH = 1024, 576, 1536, 8192, 9, 512
STREAM, SCORES = (TOKENS, WIDTH), (2, HEADS, LENGTH, LENGTH)
LABELS = torch.randint(WORDS, (TOKENS,), device=DEVICE)
PAST = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=DEVICE).tril()
UNPADDED = (torch.arange(LENGTH) < torch.tensor([[300], [LENGTH]]))[:, None, None].to(DEVICE)


def layer_norm(x, weight, bias):
    centred = x - x.mean(-1, keepdim=True)
    return centred * torch.rsqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-5) * weight + bias


def gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))


def softmax(scores, allowed):
    return (scores * 0.125).masked_fill(~allowed, -math.inf).softmax(-1)


# The eager form, the fused one, and the shapes of the inputs.
LAYERS = {
    "linear": (F.linear, kernels.linear, [STREAM, (HIDDEN, WIDTH)]),
    "linear + cross-entropy": (
        lambda x, w: F.cross_entropy(F.linear(x, w).float(), LABELS, reduction="sum"),
        lambda x, w: kernels.linear_cross_entropy(x, w, None, LABELS, -100, torch.float32),
        [STREAM, (WORDS, WIDTH)],
    ),
    "layer norm": (
        layer_norm,
        lambda x, w, b: F.layer_norm(x, (WIDTH,), w, b),
        [STREAM, (WIDTH,), (WIDTH,)],
    ),
    "RMS norm": (
        lambda x, w: w * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)),
        lambda x, w: kernels.rms_norm(x, w, 1e-5),
        [STREAM, (WIDTH,)],
    ),
    "bias + GELU": (
        lambda x, b: gelu(x + b),
        lambda x, b: F.gelu(x + b, approximate="tanh"),
        [(TOKENS, HIDDEN), (HIDDEN,)],
    ),
    "SwiGLU": (lambda g, u: F.silu(g) * u, kernels.swiglu, [(TOKENS, HIDDEN)] * 2),
    "bias + dropout + residual": (
        lambda x, b, r: r + F.dropout(x + b, 0.1),
        lambda x, b, r: kernels.dropout_add(x + b, r, 0.1, True),
        [STREAM, (WIDTH,), STREAM],
    ),
    "masked softmax": (
        lambda s: softmax(s, UNPADDED),
        lambda s: kernels.scaled_softmax(s, 0.125, UNPADDED),
        [SCORES],
    ),
    "causal softmax": (
        lambda s: softmax(s, PAST),
        lambda s: kernels.scaled_softmax(s, 0.125, None, True),
        [SCORES],
    ),
    "causal attention": (
        lambda q, k, v: softmax(q @ k.mT, PAST) @ v,
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        [(2, HEADS, LENGTH, 64)] * 3,
    ),
}
UPDATE = "unscale + norm + clip + AdamW"


def drawn(shapes, dtype=torch.float32):
    return [(torch.randn(x, device=DEVICE, dtype=dtype) * 0.1).requires_grad_() for x in shapes]


def both_passes(function, inputs):
    gradient = torch.randn_like(function(*inputs))
    return lambda: torch.autograd.grad(function(*inputs), inputs, gradient)


def kept_bytes(function, inputs):
    """What waits for the backward pass, beyond the inputs."""
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function(*inputs)
    return sum(size for key, size in sizes.items() if key not in {x.data_ptr() for x in inputs})


def update(fused):
    """The end of a step under fp16, for the weights of eight blocks."""
    weights = drawn([(HIDDEN, WIDTH), (WIDTH, WIDTH), (WIDTH,), (WIDTH,)] * 8)
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    gradients = [weight.grad for weight in weights]
    optimizer = torch.optim.AdamW(weights, **({"fused": True} if fused else {"foreach": False}))

    def one_by_one():
        total = torch.stack([gradient.mul_(2).norm() for gradient in gradients]).norm()
        for gradient in gradients:
            gradient.mul_((1 / total).clamp(max=1))
        optimizer.step()

    def all_at_once():
        torch._foreach_mul_(gradients, 2)
        clip_norm(weights, 1.0, 2.0, False)
        optimizer.step()

    return all_at_once if fused else one_by_one


def seconds(work):
    started = time.perf_counter()
    work()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def race(forms, rounds):
    """The first form's milliseconds, and how many times as fast each other one is."""
    times = [[seconds(form) for form in forms] for _ in range(2 + rounds)]
    first, *others = zip(*times[2:], strict=True)
    gains = [statistics.median(a / b for a, b in zip(first, own, strict=True)) for own in others]
    return [f"{statistics.median(first) * 1e3:.1f}", *(f"{gain:.2f}" for gain in gains)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="a part of a kernel's name")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-compile", action="store_true")
    args = parser.parse_args()
    print("| Kernel | Eager, ms | Fused, speed-up | Generated, speed-up | MB kept: eager, fused |")
    print("|---|--:|--:|--:|--:|")
    for name in (name for name in (*LAYERS, UPDATE) if any(x in name for x in args.names or [""])):
        if name == UPDATE:
            cells = [*race([update(False), update(True)], args.rounds), "", ""]
        else:
            *forms, shapes = LAYERS[name]
            inputs = drawn(shapes, DTYPE)
            kept = ", ".join(f"{kept_bytes(form, inputs) / 1e6:.1f}" for form in forms)
            forms += [] if args.no_compile else [torch.compile(forms[0])]
            cells = race([both_passes(form, inputs) for form in forms], args.rounds)
            cells += [""] * args.no_compile + [kept]
        print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
