"""The local view fails closed, and blocks run bare once they are shown to keep rows apart."""

import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.overrides import _get_current_function_mode_stack as mode_stack
from torch.utils.data import DataLoader

from isotrain import Engine, IsotrainWarning
from tests import cases
from tests.harness import assert_same, gradients, run_engine, run_ranks


class Block(nn.Linear):
    def __init__(self, function):
        super().__init__(5, 5, dtype=torch.float64)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


def warnings_of(engine, inside=torch.tanh, loss=lambda out: out.square().mean(), **options):
    model = nn.Sequential(Block(inside), Block(torch.tanh))
    model, loader = engine.prepare(model, DataLoader(cases.table(24), 8))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x, _ in loader:
            engine.backward(loss(model(x)), **options)
    return [str(each.message) for each in caught if each.category is IsotrainWarning]


def through_data(out):
    out.data.sub_(out.data.mean(0))
    return out.square().mean()


def twice(out):
    first = (out - out.mean(0)).square().mean()
    return first + out.flip(0).mul(out).mean()


def test_rows_that_meet_warn_once_for_each_line():
    def cases_in_turn():
        return [
            warnings_of(Engine(), loss=through_data),
            warnings_of(Engine(), loss=lambda out: out.logcumsumexp(0).mean(), weight=4),
            warnings_of(Engine(), loss=lambda out: torch.pdist(torch.cat([out, -out])).mean()),
            warnings_of(Engine(), inside=lambda x: x - x.mean(0)),
            warnings_of(Engine(), loss=twice),
        ]

    for *singles, two in run_ranks(cases_in_turn, 2):
        assert [len(found) for found in singles] == [1] * 4
        assert len(two) == 2
        assert all('Use Engine(view="global")' in found[0] for found in singles)


@pytest.mark.cpu
def test_a_loss_may_be_changed_in_place_by_a_keyword():
    def case(engine):
        torch.manual_seed(0)
        model, loader = engine.prepare(Block(torch.tanh), DataLoader(cases.table(8), 8))
        for x, _ in loader:
            loss = engine.backward(F.silu(model(x).square().mean(), inplace=True))
        return loss, gradients(model)

    assert_same(case, "dp=2")


def test_rows_that_meet_in_a_compiled_block_warn():
    for (found,) in run_engine(
        lambda e: warnings_of(e, lambda x: x.softmax(0)), "dp=2", compile=True
    ):
        assert "takes softmax over this rank's rows" in found


def routed(x):
    """Sorts the rows and puts them back, as routing to experts does."""
    order = x[:, 0].argsort()
    return F.gelu(x[order])[order.argsort()]


@pytest.mark.parametrize("view", ["local", "global"])
@pytest.mark.parametrize("function", [torch.tanh, routed])
def test_a_block_that_keeps_rows_apart_runs_under_no_mode(view, function):
    def case(engine):
        modes = []
        assert not warnings_of(engine, lambda x: modes.append(len(mode_stack())) or function(x))
        return modes

    for modes in run_engine(case, "dp=2", view=view):
        assert modes[0] == 1 and modes[-2:] == [0, 0]


def test_a_probe_finds_routing_that_mixes_rows():
    def case(engine):
        return warnings_of(engine, lambda x: x[x[:, 0].argsort()])

    assert all(run_engine(case, "dp=2"))


def test_the_shared_stream_is_the_references_right_after_generate():
    def case(engine):
        model = cases.llama().eval()
        model, loader = engine.prepare(model, DataLoader(torch.arange(3, 27).view(8, 3), 4))
        coins = []
        for ids in loader:
            stops = {"eos_token_id": [*range(8)], "pad_token_id": 0}
            model.generate(ids, do_sample=True, max_new_tokens=20, **stops)
            coins.append(torch.rand(()))
        return coins

    assert_same(case, "dp=2", "dp=2,zero=3")


def test_llava_is_exact_and_quiet():
    def llava():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
        sizes["num_attention_heads"] = 2
        config = transformers.LlavaConfig(
            vision_config=transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4),
            text_config=transformers.LlamaConfig(**sizes, vocab_size=64),
            image_token_id=63,
            vision_feature_layer=-1,
        )
        return transformers.LlavaForConditionalGeneration(config)

    def rows():
        ids = torch.cat([torch.full((8, 4), 63), torch.randint(3, 63, (8, 5))], 1)
        images = torch.randn(8, 3, 8, 8)
        return [
            {"input_ids": x, "labels": x.masked_fill(x == 63, -100), "pixel_values": image}
            for x, image in zip(ids, images, strict=True)
        ]

    case = cases.training(llava, lambda model, batch: model(**batch).loss, rows, 4, epochs=1)
    assert_same(case, "dp=2", tolerance=1e-5)
