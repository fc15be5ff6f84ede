"""A checkpoint from each kind of model parallelism resumes in another, and exports."""

import copy

import pytest
import torch
import transformers as tf
from torch.utils.data import DataLoader

import isotrain
from isotrain.formats.native import NativeReader
from tests.harness import DEVICE, PlainPyTorch, assert_close, run_ranks, weights

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 33}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
GPT2 = {"vocab_size": 33, "n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 8}
GPT2 |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
TOKENS = torch.randint(33, (64, 8), generator=torch.Generator().manual_seed(0))

# Each job is a count of ranks and the layouts in which it takes one step each.
RELAYS = {
    "llama": (
        lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**SIZES, tie_word_embeddings=True)),
        [
            (2, ["tp=2", "pp=2", "cp=2", "tp=2,sp=true"]),
            (4, ["tp=2,pp=2", "tp=4,tp_mode=2d", "dp=2,tp=2,zero=3"]),
        ],
    ),
    # Its fused qkv gives each tensor rank three separate ranges of columns.
    "gpt2": (
        lambda: tf.GPT2LMHeadModel(tf.GPT2Config(**GPT2)),
        [(4, ["tp=4", "dp=2,tp=2,zero=1", "dp=2,pp=2,zero=3"])],
    ),
    "mixtral": (
        lambda: tf.MixtralForCausalLM(
            tf.MixtralConfig(**SIZES, num_local_experts=4, experts_implementation="eager")
        ),
        [(2, ["dp=2,ep=2", "dp=2,zero=3", "dp=2,ep=2,zero=1"])],
    ),
}


def prepare(engine, model):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return engine.prepare(model, optimizer, DataLoader(TOKENS, batch_size=4))


def step(engine, model, optimizer, tokens):
    engine.backward(model(tokens, labels=tokens).loss)
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("family", RELAYS)
def test_a_run_passes_from_mode_to_mode(tmp_path, family):
    make, jobs = RELAYS[family]
    torch.manual_seed(0)
    start, other = make(), make()

    def case(layouts):
        for layout in layouts:
            engine = isotrain.Engine(layout)
            model, optimizer, loader = prepare(engine, other)
            if not engine.load_state(tmp_path / "run", missing_ok=True):
                engine.load_weights(model, tmp_path / "start")
            for tokens in loader:
                step(engine, model, optimizer, tokens)
                engine.save_state(tmp_path / "run")
                break
            engine.save_model(model, tmp_path / f"export-{engine.step}")

    start.save_pretrained(tmp_path / "start")
    for ranks, layouts in jobs:
        run_ranks(case, ranks, layouts)

    model, optimizer, loader = prepare(plain := PlainPyTorch(), start)
    layouts = [layout for _, layouts in jobs for layout in layouts]
    for number, (layout, tokens) in enumerate(zip(layouts, loader, strict=False), 1):
        step(plain, model, optimizer, tokens)
        saved = NativeReader(tmp_path / "run" / f"step-{number:08}").weights()
        exported = type(model).from_pretrained(tmp_path / f"export-{number}").to(DEVICE)
        try:
            assert_close({name: saved.read(name) for name in saved.tensors}, weights(model), 1e-5)
            assert_close(exported(tokens).logits, model(tokens).logits, 1e-4)
        except AssertionError as error:
            raise AssertionError(f"{layout}: {error}") from None
