"""What the fork server imports once, so that no rank has to."""

import gc
import importlib

import torch

from isotrain.torch_internals import fake_tensors

FAMILIES = ("bert", "gpt2", "llama", "mixtral", "vit")
# Not the Engine's clients, which verify must import after it has replaced the Engine.
OURS = ("engine", "models", "optim", "parallel.tensor", "planner")

for name in (
    *("pytest", "hypothesis", "peft", "tests.harness", "tests.cases"),
    *(f"transformers.models.{family}.modeling_{family}" for family in FAMILIES),
    *(f"isotrain.{package}" for package in OURS),
):
    importlib.import_module(name)

# The tests' models are tiny, and are to get the kernels and the buckets that large ones do.
importlib.import_module("isotrain.kernels.dispatch").LEAST_SIZE = 0
importlib.import_module("isotrain.parallel.data.buckets").LEAST_BYTES = 0

# torch imports much of what fake tensors need on their first use.
with fake_tensors():
    torch.ones(2, 2).matmul(torch.ones(2, 2)).softmax(0)

# transformers compiles a thousand patterns when it first saves or loads a model.
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping(
    "llama"
)

# Otherwise each rank's first collection would copy every page of the server's objects.
gc.freeze()
