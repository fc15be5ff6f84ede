import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.cases import STAGES, classify, gpt2, language, llama, mlp, sgd, table, training
from tests.harness import (
    DEVICE,
    PlainPyTorch,
    RankFailure,
    assert_same,
    expecting_warning,
    gradients,
    on_device,
    run_engine,
    weights,
)


def normalised():
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(
            nn.Conv1d(2, 2, 3, padding=1), nn.BatchNorm1d(2, momentum=momentum), nn.Tanh()
        )
        for momentum in (0.1, None)
    ]
    stem, head = (nn.Linear(5, 8), nn.Unflatten(1, (2, 4))), (nn.Flatten(), nn.Linear(8, 3))
    return nn.Sequential(*stem, *blocks, *head, nn.BatchNorm1d(3)).double()


@pytest.mark.quick
def test_batch_norm_uses_the_global_batch():
    layouts = [f"dp=3,zero={stage}" for stage in range(4)]
    assert_same(training(normalised), *layouts, "dp=3,recompute=full")


def test_batch_norm_in_micro_batches_is_refused_by_name():
    with pytest.raises(RankFailure, match=r"'2\.1' \(BatchNorm1d\) needs the statistics"):
        run_engine(training(normalised, plain=False), "micro=2")


class Branching(nn.Module):
    """Rows pick a block, so a rank may skip one that another runs. No row picks the last."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Linear(5, 3) for _ in range(4))
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.double()

    def forward(self, x):
        choice = (x[:, 0] > 0).long() + (x[:, 0] > 1)
        out = x.new_zeros(len(x), 3)
        for number, block in enumerate(self.blocks):
            if (chosen := choice == number).any():
                out[chosen] = block(x[chosen])
        return out * self.scale


@pytest.mark.quick
def test_branches_that_some_or_all_ranks_skip():
    case = training(Branching, batch_size=4)
    assert case(PlainPyTorch())["gradients"]["blocks.3.weight"] is None
    assert_same(case, *STAGES)


def test_a_parameter_in_no_model_and_parameter_groups():
    def case(engine):
        model, temperature = mlp(), nn.Parameter(torch.tensor(2.0, dtype=torch.float64))
        model[0].bias.requires_grad_(False)
        groups = [{"params": model.parameters()}, {"params": [temperature], "lr": 0.3}]
        optimizer = sgd(groups)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        optimizer, scheduler = engine.prepare(optimizer, scheduler)
        loader, model = engine.prepare(DataLoader(table(), 7), model)
        for number, (x, y) in enumerate(loader):
            model[0].bias.requires_grad_(number >= 2)
            engine.backward(F.cross_entropy(model(x) / temperature, y))
            optimizer.step()
            scheduler.step()
            model.zero_grad()
            temperature.grad = None
        return weights(model), temperature.detach(), scheduler.get_last_lr()

    assert_same(case, *STAGES)


def test_lora_on_a_frozen_base():
    def adapted():
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return get_peft_model(llama(), config)

    assert_same(language(adapted), *STAGES, tolerance=1e-5)


def test_a_gan_with_noise_drawn_in_the_loop():
    def case(engine):
        maker, judge = mlp(5), mlp(1)
        steppers = sgd(maker.parameters()), sgd(judge.parameters())
        loader = engine.prepare(maker, judge, *steppers, DataLoader(table(), 7, True))[-1]
        for real, _ in loader:
            fake = maker(torch.randn(len(real), 5, dtype=torch.float64, device=DEVICE))
            steppers[1].zero_grad()
            engine.backward(
                F.softplus(-judge(real)).mean() + F.softplus(judge(fake.detach())).mean()
            )
            steppers[1].step()
            steppers[0].zero_grad()
            engine.backward(F.softplus(-judge(fake)).mean())
            steppers[0].step()
        return weights(maker), weights(judge), gradients(judge)

    assert_same(case, *STAGES)


def test_a_frozen_teacher_and_a_moving_average():
    def case(engine):
        student, teacher = mlp(), mlp().requires_grad_(False)
        teacher[0].weight.mul_(2)
        loader = engine.prepare(student, teacher, DataLoader(table(), 7))[-1]
        optimizer, average = engine.prepare(sgd(student.parameters())), copy.deepcopy(student)
        for x, _ in loader:
            engine.backward(F.mse_loss(student(x), teacher(x)))
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                for models in ((teacher, student), (average, student)):
                    for slow, fast in zip(*(m.parameters() for m in models), strict=True):
                        slow.lerp_(fast, 0.1)
                student[0].weight[0].zero_()
        return weights(student), weights(teacher), average(table(2).tensors[0].to(DEVICE)).detach()

    assert_same(case, *STAGES)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_models_own_gradient_checkpointing(reentrant):
    def checkpointed():
        model = llama()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    assert_same(language(checkpointed), *STAGES, tolerance=1e-5)


@pytest.mark.parametrize("make", [llama, gpt2])
def test_recompute_and_replicas(make):
    layouts = ["recompute=full", "dp=2,zero=3,recompute=full", "dp=2,recompute=selective"]
    layouts += [f"dp=4,replicas=2,zero={stage}" for stage in (1, 2, 3)]
    assert_same(language(make), *layouts, tolerance=1e-5)


@pytest.mark.parametrize("first", [True, False], ids=["compiled first", "prepared first"])
def test_torch_compile(first):
    compiled = functools.partial(torch.compile, backend="aot_eager")

    class WithLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp()

        def forward(self, x, y):
            out = self.body(x)
            return F.cross_entropy(out, y.masked_fill(y == 0, -100)) + 0.1 * out.square().sum()

    def case(engine):
        model = WithLoss()
        plain = isinstance(engine, PlainPyTorch)
        runner = engine.prepare(compiled(model) if first and not plain else model)
        runner = runner if first or plain else compiled(runner)
        optimizer, loader = engine.prepare(sgd(model.parameters()), DataLoader(table(14), 7))
        losses = []
        for batch in loader:
            losses.append(engine.backward(runner(*batch)))
            optimizer.step()
            optimizer.zero_grad()
        return losses, weights(model)

    assert_same(case, "dp=2", "dp=2,zero=3")


def test_reading_and_clipping_gradients():
    def case(engine):
        model = mlp()
        listed = list(model.parameters())
        model, optimizer, loader = engine.prepare(model, sgd(listed), DataLoader(table(), 7))
        seen = []
        for batch in loader:
            engine.backward(classify(model, batch))
            seen.append([listed[0].grad[1, 2].item(), listed[0].grad.abs().mean().item()])
            seen.append([listed[0].grad.norm(dim=0), listed[0].grad.data.norm(1)])
            seen.append(torch.nn.utils.clip_grad_norm_(listed, 0.4))
            seen.append(engine.clip_grad_norm_(listed, 0.3))
            seen.append(engine.clip_grad_norm_(listed, 0.05, norm_type=float("inf")))
            engine.clip_grad_value_(listed, 0.02)
            optimizer.step()
            optimizer.zero_grad()
        return seen, weights(model)

    assert_same(case, *STAGES)


def test_reading_a_sharded_gradient_on_one_rank_is_an_error():
    def case(engine):
        model = engine.prepare(mlp())
        engine.backward(classify(model, on_device(table(4).tensors)))
        if engine.is_main_process:
            model[0].weight.grad.sum()
        engine.wait_for_everyone()

    with pytest.raises(RankFailure, match=r"rank 0: reading a sharded.*:\d+\n.*rank 1"):
        run_engine(case, "dp=2,zero=2")


def test_a_buffer_that_follows_local_rows_warns():
    class Tracking(nn.Linear):
        def __init__(self):
            super().__init__(5, 3, dtype=torch.float64)
            self.register_buffer("seen", torch.zeros(5, dtype=torch.float64))

        def forward(self, x):
            self.seen.add_(x.amax(0))
            return super().forward(x)

    run_engine(expecting_warning(training(Tracking), "buffer 'seen'"), "dp=2")


def test_ranks_that_were_not_seeded_start_from_the_first_ranks_weights():
    def case(engine):
        torch.manual_seed(engine.process_index)
        return weights(engine.prepare(nn.Linear(3, 3)))

    assert_same(case, "dp=2", "dp=2,zero=3")


def test_a_buffer_that_changes_in_each_pass():
    def model():
        torch.manual_seed(0)
        return nn.Sequential(
            nn.Linear(5, 4), nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))
        ).double()

    assert_same(training(model), "recompute=full")
    run_engine(
        expecting_warning(training(model, plain=False), "changes in each forward"), "micro=2"
    )


def test_a_gradient_hook_warns():
    def model():
        hooked = mlp()
        hooked[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        return hooked

    run_engine(expecting_warning(training(model), "hook on '0.weight'"), "dp=2")


def test_a_pretrained_model_keeps_its_layers_policies_through_train_and_eval(tmp_path):
    llama().save_pretrained(tmp_path)

    def case(engine):
        model, seen = type(llama()).from_pretrained(tmp_path), set()
        model.model.layers[0].mlp.register_forward_hook(lambda _, __, y: seen.add(y.dtype))
        engine.prepare(model)
        wrapped = [vars(module).get("forward") for module in model.modules()]
        for training_mode in (True, False):
            model.train(training_mode)(torch.arange(4, device=engine.device)[None])
        assert wrapped == [vars(module).get("forward") for module in model.modules()]
        return seen

    assert run_engine(case, "dp=1", precision="bf16,deny=mlp", fuse=True) == [{torch.float32}]
