"""The plan, as found from a model's structure and dataflow."""

import copy
import pickle

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from isotrain import models
from isotrain.errors import InputError
from isotrain.parallel.plan import infer_plan
from tests.tensor.models import build


def roles(plan, within=""):
    """The roles of the split matrices whose names begin with `within`, by the rest of the name."""
    return {
        name.removeprefix(within).removesuffix(".weight"): entry.role
        for name, entry in plan.entries.items()
        if name.startswith(within) and entry.dim is not None and len(entry.shape) > 1
    }


def owners(plan, name, ranks):
    return "".join(map(str, plan.entries[name].owners(ranks)))


class Oddity(nn.Module):
    """Names that say nothing, qkv interleaved by head, einsum, a fused gate and bare weights."""

    def __init__(self):
        super().__init__()
        self.d = nn.Parameter(torch.randn(3, 4))
        self.c = nn.Linear(4, 4)
        self.b = nn.Linear(4, 6)
        self.a = nn.Linear(4, 12)
        self.e = nn.Linear(4, 4)

    def forward(self, x):
        q, k, v = self.a(x).unflatten(-1, (2, 3, 2)).unbind(-2)
        weights = torch.einsum("bqhd,bkhd->bhqk", q, k).softmax(-1)
        x = x + self.c(torch.einsum("bhqk,bkhd->bqhd", weights, v).flatten(2))
        gate, up = self.b(x).chunk(2, -1)
        return x + (F.silu(gate) * up) @ self.d + self.e(x)


@pytest.mark.quick
def test_roles_come_from_dataflow_and_not_from_names():
    plan = infer_plan(nn.Sequential(Oddity(), Oddity()))
    assert roles(plan, "1.") == {"a": "column", "c": "row", "b": "column", "d": "row"}
    assert owners(plan, "1.a.weight", 2) == owners(plan, "1.a.bias", 2) == "000000111111"
    assert owners(plan, "1.b.weight", 3) == "012012"
    assert plan.entries["1.d"].dim == 0
    assert {"1.e.weight", "1.c.bias"} <= set(plan.replicated)


def test_fused_conv1d_is_split_by_head_in_each_part():
    plan = infer_plan(build("gpt2", hidden_size=8))
    assert plan.entries["transformer.h.1.attn.c_attn.weight"].dim == 1
    assert owners(plan, "transformer.h.1.attn.c_attn.weight", 3) == "00001122" * 3
    assert owners(plan, "transformer.h.1.attn.c_proj.weight", 3) == "00001122"


def test_query_heads_stay_with_their_key_head_while_there_are_enough_of_those():
    plan = infer_plan(build("llama", hidden_size=12, num_attention_heads=6))
    query, key = (f"model.layers.0.self_attn.{letter}_proj.weight" for letter in "qk")
    assert (owners(plan, query, 2), owners(plan, key, 2)) == ("000000111111", "0011")
    assert (owners(plan, query, 6), owners(plan, key, 6)) == ("001122334455", "0033")


@pytest.mark.parametrize("name", ["llama", "bert", "vit", "mixtral"])
def test_eager_attention_gives_the_same_plan(name):
    assert infer_plan(build(name, attn_implementation="eager")) == infer_plan(build(name))


def test_dataflow_alone_agrees_with_the_plan_that_transformers_gives():
    model = build("llama")
    styles = {name.split(".")[-1]: style for name, style in model.tp_plan.items()}
    for module in (model, model.model):
        module.tp_plan = {}
    found = roles(infer_plan(model), "model.layers.1.")
    assert len(found) == 7
    assert all(f"{role[:3]}wise" == styles[name.split(".")[-1]] for name, role in found.items())


def test_the_plan_of_transformers_serves_where_the_probe_cannot_run(monkeypatch):
    model = build("llama")
    expected = roles(infer_plan(model))
    monkeypatch.setattr(type(model.model.layers[0].self_attn), "forward", lambda *_, **__: 1 / 0)
    plan = infer_plan(model)
    assert roles(plan) == expected
    assert owners(plan, "model.layers.0.self_attn.q_proj.weight", 3) == "0" * 12 + "1" * 6 + "2" * 6


def test_mixer_stock_attention_experts_and_lora():
    assert set(roles(infer_plan(build("mixer-nano")), "blocks.1.").items()) == {
        (f"{mlp}_mlp.{layer}", role)
        for mlp in ("token", "channel")
        for layer, role in (("up", "column"), ("down", "row"))
    }
    stock = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    assert roles(infer_plan(stock), "layers.1.") == {
        "self_attn.in_proj_weight": "column",
        "self_attn.out_proj": "row",
        "linear1": "column",
        "linear2": "row",
    }
    experts = infer_plan(build("mixtral", intermediate_size=16))
    assert owners(experts, "model.layers.0.mlp.experts.gate_up_proj", 2) == ("0" * 8 + "1" * 8) * 2
    assert "model.layers.0.mlp.gate.weight" in experts.replicated
    lora = peft.get_peft_model(build("llama"), peft.LoraConfig(target_modules=["q_proj", "o_proj"]))
    found = roles(infer_plan(lora), "base_model.model.model.layers.0.self_attn.")
    assert {name: role for name, role in found.items() if "lora" in name} == {
        "q_proj.lora_B.default": "column",
        "o_proj.lora_A.default": "row",
    }


def test_huge_models_on_the_meta_device():
    config = transformers.LlamaConfig(
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
    )
    with torch.device("meta"):
        plan = infer_plan(transformers.LlamaForCausalLM(config))
        assert infer_plan(models.build("gpt3")).replicated_share < 1e-3
    assert plan.replicated_share < 1e-4
    assert "column (64 heads in 8 groups)" in str(plan)
    assert pickle.loads(pickle.dumps(plan)) == plan


def test_probing_leaves_no_trace():
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 4), nn.BatchNorm1d(4))
    model[0].register_forward_hook(lambda *_: pytest.fail("a hook ran"))
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert roles(infer_plan(model)) == {"0": "column", "2": "row"}
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert model.training


def test_overrides_carry_over_to_the_rest_of_a_family():
    model = build("gpt2-nano")
    plan = infer_plan(model, {"blocks.0.attention.key": "replicated", "head": "replicated"})
    assert roles(plan, "blocks.0.") == {"mlp.up": "column", "mlp.down": "row"}
    assert len(roles(plan, "blocks.1.")) == 6
    assert "embedding.tokens.weight" in plan.replicated

    chain = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 8), nn.Linear(8, 4))
    assert roles(infer_plan(chain)) == {"0": "column", "1": "row"}
    assert roles(infer_plan(chain, {"2": "row"})) == {"1": "column", "2": "row"}
    assert roles(infer_plan(chain, {"1.weight": "colwise"})) == {"1": "column", "2": "row"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"mlp.upp": "column"}, "matches nothing in GPT. Did you mean 'mlp.up'"),
        ({"mlp.up": "colum"}, "Did you mean 'column'"),
        ({"*norm": "row"}, "is a linear layer"),
        (["mlp.up"], "takes patterns and roles"),
    ],
)
def test_bad_overrides_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        infer_plan(build("gpt2-nano"), overrides)


def test_the_plan_prints_one_line_for_all_blocks_and_what_stays_replicated():
    lines = [" ".join(line.split()) for line in str(infer_plan(build("gpt2"))).splitlines()]
    assert "transformer.h.*.attn.c_attn.weight (24, 72) column (3 fused parts, 4 heads)" in lines
    assert "stay replicated, above all transformer.wpe.weight" in lines[-1]
