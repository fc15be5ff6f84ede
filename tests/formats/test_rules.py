import random

import pytest
import torch
import torch.nn.functional as F

from isotrain.errors import InputError
from isotrain.formats import open_checkpoint, reshaping
from isotrain.formats.tree import Lazy
from tests.formats.helpers import assert_identical, network, read_all, save_dcp, save_hf, to, train

pytestmark = pytest.mark.quick


@pytest.fixture
def apply(tmp_path):
    def run(rules, tensors, encoding="utf-8"):
        (tmp_path / "rules.yaml").write_text(rules, encoding=encoding)
        source, rules = save_hf(tmp_path / "in", tensors), [str(tmp_path / "rules.yaml")]
        return read_all(to(source, tmp_path / "out", "hf", rules=rules, force=True))

    return run


def test_stacked_layers_there_and_back(apply):
    original = {"layers.qkv": torch.randn(12, 4, 3, 2), "norm": torch.randn(4)}
    there = """
    - {match: "layers.*", unstack: 0, to: "layers.{i}.*"}
    - {match: "*.qkv", reshape: [4, -1]}
    - {match: "*.qkv", transpose: true}
    - {match: "*.qkv", split: 0, sizes: [4, 2], to: ["*.q", "*.kv"]}
    - {match: "*.kv", split: 0, to: ["*.k", "*.v"]}
    - {match: norm, to: final.weight}
    """
    expected = {"final.weight": original["norm"]}
    for number, layer in enumerate(original["layers.qkv"]):
        parts = layer.reshape(4, 6).T.split([4, 1, 1])
        expected |= {f"layers.{number}.{x}": part for x, part in zip("qkv", parts, strict=True)}
    assert_identical(apply(there, original), expected)
    back = """
    rules:
    - {match: ["*.q", "*.k", "*.v"], join: 0, to: "*.qkv"}
    - {match: "layers.{i}.*", stack: 0, to: "layers.*"}
    - {match: layers.qkv, transpose: [0, 2, 1]}
    - {match: layers.qkv, reshape: [12, 4, 3, 2]}
    - {match: "final.{kind}", drop: true}
    """
    copies = {name: tensor.clone() for name, tensor in expected.items()}
    assert_identical(apply(back, copies), {"layers.qkv": original["layers.qkv"]})


def test_any_box_of_any_chain_of_operations():
    dice = random.Random(0)
    for _ in range(300):
        tensor = torch.arange(24).view(2, 3, 4)
        lazy = Lazy.of(tensor)
        for operation in dice.choices(
            ["permute", "flatten", "split", "unstack", "cat", "stack"], k=4
        ):
            if not tensor.dim():
                break
            axis = dice.randrange(-tensor.dim(), tensor.dim())
            if operation == "permute":
                order = dice.sample(range(tensor.dim()), tensor.dim())
                tensor, lazy = tensor.permute(order), reshaping.transpose(lazy, order)
            elif operation == "flatten":
                tensor = tensor.flatten(axis)
                lazy = reshaping.reshape(lazy, list(tensor.shape))
            elif operation == "split":
                sizes = [tensor.shape[axis] // 2, (tensor.shape[axis] + 1) // 2]
                tensor, lazy = tensor.split(sizes, axis)[1], reshaping.split(lazy, axis, sizes)[1]
            elif operation == "unstack":
                tensor, lazy = tensor.unbind(axis)[-1], reshaping.unstack(lazy, axis)[-1]
            else:
                ours = reshaping.join if operation == "cat" else reshaping.stack
                lazy = ours([lazy, Lazy.of(-tensor)], axis)
                tensor = getattr(torch, operation)([tensor, -tensor], axis)
        box = tuple(slice(*sorted(dice.sample(range(n + 1), 2))) for n in tensor.shape)
        assert torch.equal(lazy.read(box), tensor[box])


def test_flax_conventions_compute_the_same(tmp_path):
    flax = {
        "conv.kernel": torch.randn(3, 2, 4, 5),
        "dense.kernel": torch.randn(4, 6),
        "dense.bias": torch.randn(6),
        "norm.scale": torch.randn(6),
        "embed.embedding": torch.randn(9, 4),
        "kernel": torch.randn(2, 3),
    }
    source = save_hf(tmp_path / "in", {f"params.{name}": t for name, t in flax.items()})
    out = to(source, tmp_path / "torch", "hf", rules=["flax"])
    weights, rows, patch = read_all(out), torch.randn(2, 4), torch.randn(3, 2, 4)
    torch.testing.assert_close(F.linear(rows, weights["dense.weight"]), rows @ flax["dense.kernel"])
    torch.testing.assert_close(
        F.conv2d(patch.permute(2, 0, 1), weights["conv.weight"]).flatten(),
        torch.einsum("hwi,hwio->o", patch, flax["conv.kernel"]),
    )
    assert torch.equal(weights["embed.weight"], flax["embed.embedding"])
    assert torch.equal(weights["norm.weight"], flax["norm.scale"])
    assert_identical(read_all(to(out, tmp_path / "back", "hf", rules=["to-flax"])), flax)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_optimizer_state_follows_its_weights(tmp_path):
    model = network()
    adamw = torch.optim.AdamW(model.parameters())
    train(model, adamw, 2)
    source, rules = save_dcp(tmp_path / "in", model, adamw), tmp_path / "rules.json"
    rules.write_text('[{"match": ["0.*", "2.*"], "join": 0, "to": "both.*"}]')
    reader = open_checkpoint(to(source, tmp_path / "out", "dcp", rules=[str(rules), "to-flax"]))
    (optimizer,) = reader.contents.training.optimizers
    names = {"both.kernel", "both.bias", "4.kernel", "4.bias"}
    assert set(optimizer.param_groups[0]["params"]) == optimizer.state.keys() == names
    expected = torch.cat([adamw.state[model[i].weight]["exp_avg_sq"] for i in (0, 2)]).T
    assert torch.equal(reader.read(optimizer.state["both.kernel"]["exp_avg_sq"]), expected)
    assert reader.read(optimizer.state["both.kernel"]["step"]) == 2

    adamw.state[model[2].weight]["step"] += 1
    with pytest.raises(InputError, match="differ in their optimizer's"):
        to(save_dcp(tmp_path / "odd", model, adamw), tmp_path / "no", "dcp", rules=[str(rules)])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_rules_as_windows_saves_them(apply, encoding):
    assert list(apply("- match: a\r\n  to: é\r\n", {"a": torch.ones(1)}, encoding)) == ["é"]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("- {match: *.w, to: x}", "need quotes"),
        ("match: a", "should be a list"),
        ("- {match: a, transpos: true}", "rule 1: unknown key 'transpos'. Did you mean"),
        ("- {match: a, reshape: six}", "`reshape`"),
        ("- {match: a, transpose: true, reshape: [6]}", "one rule for each"),
        ("- {match: a, to: '{x}'}", "that `match` lacks"),
        ("- {match: a, unstack: 0, to: b}", "needs {i}"),
        ("- {match: nothing, to: x}", "matches no tensor"),
        ("- {match: nothing, to: x, optional: true}", "No rule matches"),
        ("- {match: a, to: l.0}", "two tensors the name 'l.0'"),
        ("- {match: a, reshape: [4, -1]}", "at 'a', float32.2, 3. cannot take the shape"),
        ("- {match: a, transpose: [0, 0]}", "not an order"),
        ("- {match: a, split: 1, to: [x, y]}", "does not split"),
        ("- {match: a, split: 2, to: [x, y]}", "has no axis 2"),
        ("- {match: [a, l.0], join: 0, to: x}", "do not join"),
        ("- {match: [a, b], join: 0, to: x}", "there is 'a' but no 'b'"),
        ("- {match: 'l.{i}', stack: 0, to: x}", "but no 'l.1'"),
        ("- {match: '*', drop: true}", "drop every tensor"),
    ],
)
def test_bad_rules(apply, rules, message):
    with pytest.raises(InputError, match=message):
        apply(rules, {"a": torch.ones(2, 3), "l.0": torch.ones(2), "l.2": torch.ones(2)})
