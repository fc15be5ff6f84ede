"""What scripts do to their weights and gradients between the Engine's calls."""

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader

from isotrain import IsotrainError
from tests.cases import classify, llama, mlp, sgd, table, training
from tests.harness import DEVICE, assert_same, run_engine, weights


def changing(change):
    def case(engine):
        model = mlp()
        loader = DataLoader(table(21), 7)
        model, optimizer, loader = engine.prepare(model, sgd(model.parameters()), loader)
        seen = None
        for step, batch in enumerate(loader):
            engine.backward(classify(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            if step == 0:
                seen = change(model, optimizer)
        return seen, weights(model)

    return case


def replace_a_weight(model, optimizer):
    model[4].weight = nn.Parameter(model[4].weight.detach().flip(0))
    optimizer.add_param_group({"params": model[4].weight})


def prune_a_layer(model, _):
    prune.l1_unstructured(model[2], "weight", 0.3)


@torch.no_grad()
def call_with_other_weights(model, _):
    others = {name: tensor.flip(0) for name, tensor in model.named_parameters()}
    return torch.func.functional_call(model, others, others["0.weight"])


@pytest.mark.parametrize("change", [replace_a_weight, prune_a_layer, call_with_other_weights])
def test_what_takes_a_sharded_weights_place_is_used(change):
    assert_same(changing(change), "dp=2,zero=3")


def test_a_weight_is_initialised_again():
    def initialise(model, _):
        nn.init.orthogonal_(model[2].weight)

    assert_same(changing(initialise), "dp=2,zero=3", "pp=2")


def test_views_of_a_sharded_weight_follow_it_and_write_to_it():
    def through_views(model, _):
        weight, bias = model[2].weight.data, model[2].bias.data
        top, rest = weight[:1], weight[1:]
        top.mul_(2)
        torch.neg(rest, out=rest)
        weight.add_(0.1)
        torch._foreach_mul_([top, bias.view(4, 4)], 3)
        return rest

    def case(engine):
        view, trained = changing(through_views)(engine)
        return view.clone(), trained

    assert_same(case, "dp=2,zero=3", "pp=2")


def test_an_edit_between_two_forward_passes():
    def case(engine):
        model = engine.prepare(llama())
        weight, ids = model.lm_head.weight.data, torch.arange(4, device=engine.device)[None]
        model(ids)
        weight.mul_(2)
        return model(ids).logits.detach()

    assert_same(case, "dp=2,zero=3", tolerance=1e-5)


def test_a_new_dtype_after_prepare_is_refused():
    def case(engine):
        model = engine.prepare(mlp()).float()
        with pytest.raises(IsotrainError, match="Do that before prepare"):
            engine.backward(model(torch.ones(1, 5, device=DEVICE)).mean())

    run_engine(case, "dp=2")


def test_safetensors_is_not_given_a_part_for_the_whole():
    def case(engine):
        model = engine.prepare(llama())
        with pytest.raises(IsotrainError, match="save_model"):
            safetensors.torch.save(model.lm_head.state_dict())

    run_engine(case, "dp=2,zero=3")


def test_a_sharded_weights_array_can_be_read_but_not_written():
    def case(engine):
        array = engine.prepare(mlp())[0].bias.detach().numpy(force=DEVICE != "cpu")
        assert array.tolist() == mlp()[0].bias.tolist()
        with pytest.raises(ValueError, match="read-only"):
            array[:] = 7

    run_engine(case, "dp=2,zero=3")


def test_offloaded_state_is_replaced(tmp_path):
    def halve(_, optimizer):
        for state in optimizer.state.values():
            state["momentum_buffer"] = state["momentum_buffer"] / 2

    assert_same(changing(halve), "dp=2,offload=disk", env={"ISOTRAIN_OFFLOAD_DIR": tmp_path})


def test_a_fused_update_inside_an_unknown_optimizer():
    class Own(torch.optim.AdamW):
        def step(self):
            super().step()

    case = training(optimizer=lambda parameters: Own(parameters, fused=True), epochs=1)
    assert_same(case, "dp=2,zero=1", "dp=2,zero=3")


def test_a_scripts_own_grad_scaler():
    def case(engine):
        model, scaler = mlp().float(), torch.amp.GradScaler(engine.device.type)
        loader = DataLoader(table(21), 7)
        model, optimizer, loader = engine.prepare(model, sgd(model.parameters()), loader)
        for step, (x, y) in enumerate(loader):
            engine.backward(scaler.scale(classify(model, (x.float(), y))))
            if step == 1:
                model[4].weight.grad[0, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return scaler.get_scale(), weights(model)

    assert_same(case, "dp=2", "dp=2,zero=3", "pp=2", tolerance=1e-5)
