"""What the fork server imports once, so that no rank has to."""

import importlib

for name in (
    "torch._dynamo",  # every optimizer imports it
    "pytest",
    "hypothesis",
    "tests.harness",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
    "peft",
    "isotrain.engine",
):
    importlib.import_module(name)
