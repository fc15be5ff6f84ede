"""Unedited models train in every tensor and context layout as they do in plain PyTorch."""

import functools

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader

from isotrain import Engine
from isotrain.errors import InputError
from tests.harness import (
    DEVICE,
    PlainPyTorch,
    RankFailure,
    assert_close,
    assert_same,
    gradients,
    on_device,
    run_engine,
    run_ranks,
    weights,
)
from tests.tensor.models import OTHERS, WORDS, batch_for, build

ZOO = ("gpt2-nano", "bert-nano", "vit-nano", "mixer-nano", "moe-nano", "widenet-nano")
# transformers' causal models compute their loss, and some their norms, in float32.
EXACT, ROUNDED = (*ZOO, "bert", "vit"), ("llama", "gpt2", "mixtral")


def train(engine, model, plan=None):
    """A step on four rows, then one on a last row, both padded."""
    torch.manual_seed(1)
    data = batch_for(model, rows=5, padded=True)
    rows = [{key: column[row] for key, column in data.items()} for row in range(5)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    loader = DataLoader(rows, batch_size=4)
    model, optimizer, loader = engine.prepare(model.train(), optimizer, loader, plan=plan)
    losses = []
    for batch in loader:
        optimizer.zero_grad()
        losses.append(engine.forward_backward(lambda part: model(**part).loss, batch))
        engine.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return losses, gradients(model), weights(model)


def train_all(names, engine, **changes):
    return {name: train(engine, build(name, **changes)) for name in names}


@functools.cache
def reference(names):
    return train_all(names, PlainPyTorch())


def check(layout, exact, rounded):
    for results in run_engine(functools.partial(train_all, exact + rounded), layout):
        for names, tolerance in ((exact, 1e-10), (rounded, 1e-5)):
            assert_close({name: results[name] for name in names}, reference(names), tolerance)


@pytest.mark.parametrize(
    "layout", ["tp=3,sp=true", "cp=3", "tp=4,tp_mode=2d", "dp=2,tp=2,pp=2,zero=3"]
)
def test_the_zoo_and_transformers_families(layout):
    check(layout, EXACT, ROUNDED)


@pytest.mark.parametrize(
    "layout",
    [
        "tp=8,tp_mode=2.5d,depth=2",
        "tp=8,tp_mode=3d",
        "tp=2,sp=true,cp=2,micro=2,recompute=selective",
        "dp=2,tp=2,sp=true,zero=3,recompute=full",
        "cp=2,pp=2,schedule=1f1b,micro=2",
    ],
)
def test_larger_grids_and_combinations(layout):
    check(layout, ("vit-nano",), ("llama", "gpt2"))


def test_other_families():
    check("tp=2,sp=true,cp=2", (), tuple(OTHERS))


@pytest.mark.quick
def test_users_own_loss_evaluation_and_generation():
    def case(engine):
        model = engine.prepare(build("llama"))
        tokens = batch_for(model)["input_ids"]
        logits = model(tokens).logits
        loss = F.cross_entropy(logits[:, :-1].reshape(-1, WORDS), tokens[:, 1:].reshape(-1))
        loss = engine.backward(loss + 1e-3 * logits.logsumexp(-1).square().mean())
        correct = (logits.argmax(-1) == tokens).sum()
        with torch.inference_mode():
            evaluated = model.eval()(tokens).logits
        written = model.generate(tokens[:, :3], max_new_tokens=3, do_sample=False)
        assert type(evaluated) is type(logits.detach()) is torch.Tensor
        return loss, gradients(model), correct, logits.detach(), evaluated, written

    assert_same(case, "tp=2", "cp=2", tolerance=1e-6)


def test_eager_attention_gradient_checkpointing_lora_and_a_poor_plan():
    def case(engine):
        checkpointed = {flag: build("gpt2", attn_implementation="eager") for flag in (False, True)}
        for flag, model in checkpointed.items():
            model.gradient_checkpointing_enable({"use_reentrant": flag})
        settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        lora = peft.get_peft_model(build("llama"), settings).double()
        poor = {"q_proj": "row", "o_proj": "column", "up_proj": "replicated"}
        runs = [train(engine, model) for model in (*checkpointed.values(), lora)]
        return [*runs, train(engine, build("llama", tie_word_embeddings=False), poor)]

    assert_same(case, "tp=2,sp=true,cp=2", tolerance=1e-5)


def test_models_of_stock_layers():
    def case(engine):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(12, 3, 20, dropout=0.0, batch_first=True)
        models = (
            nn.TransformerEncoder(layer, 2, enable_nested_tensor=False),
            nn.Sequential(nn.Linear(12, 9), nn.Tanh(), nn.Linear(9, 12)),
        )
        results = []
        for model in models:
            model, x = (
                engine.prepare(model.double()),
                torch.randn(3, 5, 12, dtype=torch.float64).to(DEVICE),
            )
            results.append((engine.backward(F.mse_loss(model(x), x)), gradients(model)))
        return results

    assert_same(case, "tp=2", "tp=4,tp_mode=2d")


def test_a_gradient_penalty_is_exact_in_1d_and_refused_where_it_would_be_wrong():
    def case(engine):
        torch.manual_seed(0)
        critic = engine.prepare(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).double())
        x = torch.randn(4, 4, dtype=torch.float64).to(DEVICE).requires_grad_()
        (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
        return engine.backward(slope.square().mean()), critic[0].weight.grad.cpu().clone()

    assert_same(case, "tp=2")
    with pytest.raises(RankFailure, match="A second derivative"):
        run_engine(case, "tp=4,tp_mode=2d")


def test_grouped_experts():
    def case(engine):
        model = build("mixtral", experts_implementation="grouped_mm", intermediate_size=48)
        return train(engine, model.float())

    assert_same(case, "tp=2", tolerance=1e-4)


def test_autocast():
    def case(engine):
        model = engine.prepare(build("gpt2-nano").float())
        with torch.autocast(DEVICE, torch.bfloat16):
            output = model(**batch_for(model))
        assert output.logits.dtype == torch.bfloat16
        return engine.backward(output.loss), gradients(model)

    assert_same(case, "tp=2,sp=true,cp=2", "tp=4,tp_mode=2d", tolerance=4e-3)


def test_a_compiled_model_runs_its_split_operations_uncompiled():
    def case(engine):
        model = build("gpt2-nano")
        compiled = (
            torch.compile(model, backend="aot_eager") if isinstance(engine, Engine) else model
        )
        loss = engine.prepare(compiled)(**batch_for(model)).loss
        return engine.backward(loss), gradients(model)

    assert_same(case, "tp=2,sp=true")


def test_dropout_is_exact_on_request():
    def case(engine):
        return train(engine, build("gpt2-nano", dropout=0.2))

    (expected,) = run_engine(case, "", ranks=1, exact_random=True)
    assert_same(case, "tp=2,sp=true,cp=2", expected=expected, exact_random=True)


def test_ordinary_dropout_keeps_ranks_in_step_and_repeats_under_recomputation():
    def case(engine):
        return train(engine, build("gpt2-nano", dropout=0.2))

    first, *others = run_engine(case, "tp=2,cp=2")
    for result in (*others, run_engine(case, "tp=2,cp=2,recompute=full")[0]):
        assert_close(result, first)
    assert first[0] != reference(("gpt2-nano",))["gpt2-nano"][0]


def test_a_checkpoint_resumes_in_other_modes_and_its_export_opens(tmp_path):
    def step(engine, load, save):
        model = build("gpt2")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        model, optimizer = engine.prepare(model, optimizer)
        if load:
            engine.load_state(tmp_path)
        engine.backward(model(**on_device(batch)).loss)
        optimizer.step()
        engine.save_state(tmp_path)
        engine.save_model(model, tmp_path / save)

    expected = build("gpt2")
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1, momentum=0.9)
    batch = batch_for(expected)
    layouts = ("tp=4,tp_mode=2d", "tp=3", "tp=8,tp_mode=3d", "cp=2", "tp=8,tp_mode=2.5d,depth=2")
    for number, layout in enumerate((*layouts, "tp=2,sp=true")):
        run_engine(functools.partial(step, load=number > 0, save=f"export-{number}"), layout)
        optimizer.zero_grad()
        expected(**batch).loss.backward()
        optimizer.step()
        exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / f"export-{number}")
        assert_close(exported(**batch).logits, expected(**batch).logits, 1e-5)


def test_an_output_used_on_one_rank_alone_is_an_error_and_not_a_hang():
    def case(engine):
        model = engine.prepare(build("gpt2-nano"))
        output = model(**batch_for(model))
        if engine.is_main_process:
            output.logits.argmax(-1)
        engine.backward(output.loss)

    with pytest.raises(RankFailure, match="made different calls"):
        run_engine(case, "tp=2")


def test_layouts_with_nothing_to_split_are_refused_with_one_that_works():
    def rank():
        with pytest.raises(InputError, match=r"tp=2 has nothing to split.*'dp=2'"):
            Engine("tp=2").prepare(nn.Sequential(nn.Conv1d(2, 2, 1), nn.Conv1d(2, 2, 1)))
        with pytest.raises(InputError, match=r"cp=2 cuts the sequence.*'dp=2'"):
            Engine("cp=2").prepare(nn.Linear(2, 2))

    run_ranks(rank, 2)


@pytest.mark.cpu("plain PyTorch takes nested tensors here, which are not simulated")
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_stock_encoder_evaluates_padded_rows():
    def case(engine):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(12, 2, 20, batch_first=True)
        model = engine.prepare(nn.TransformerEncoder(layer, 2)).eval()
        padding = torch.arange(5) >= torch.tensor([[5], [3]])
        with torch.no_grad():
            return model(torch.randn(2, 5, 12), src_key_padding_mask=padding)[~padding]

    assert_same(case, "cp=2", tolerance=1e-5)
