from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from isotrain.formats import open_checkpoint
from isotrain.formats.convert import Options, convert

SHARED = Path(__file__).resolve().parents[3] / "shared" / "data"


def shared(relative):
    if not (SHARED / relative).exists():
        pytest.skip(f"needs ../shared/data/{relative}")
    return SHARED / relative


def to(source, destination, target, **options):
    convert(source, destination, Options(target, **options))
    return destination


def read_all(path):
    reader = open_checkpoint(path)
    return {name: reader.read(name).clone() for name in reader.tensors}


def save_hf(folder, tensors):
    folder.mkdir(exist_ok=True)
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    return folder


def assert_identical(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert bits(found[name]) == bits(tensor), name


def bits(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
    return flat.view(torch.uint8).numpy().tobytes()


def assorted():
    """Odd sizes leave later tensors unaligned in formats that do not pad."""
    torch.manual_seed(0)
    return {
        "mask": torch.tensor([True, False, True]),
        "layers.0.weight": torch.randn(5, 7, 3),
        "layers.1.weight": torch.randn(7, 3).bfloat16(),
        "half": torch.randn(3).half(),
        "special": torch.tensor([-0.0, torch.nan, torch.inf, 5e-324], dtype=torch.float64),
        "count": torch.tensor(2**62 + 1),
        "codes": torch.arange(6).to(torch.uint32),
        "fp8": torch.randn(2, 3).to(torch.float8_e4m3fn),
        "mapped": torch.randn(3, 150, 130),
        "zeros": torch.zeros(4, 2),
    }


def flip(file, position):
    data = bytearray(file.read_bytes())
    data[position] ^= 0x10
    file.write_bytes(data)


def network(seed=0):
    """Two layers have the same shapes, so that a mix-up of their state would show."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))


def train(model, optimizer, steps, start=0):
    for step in range(start, start + steps):
        rows = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(rows).square().mean().backward()
        optimizer.step()


def save_dcp(folder, model, optimizer):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder, no_dist=True)
    return folder


def save_accelerate(folder, model, optimizer, *others, scheduler=True, **options):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    schedulers = [torch.optim.lr_scheduler.MultiStepLR(optimizer, [5])] if scheduler else []
    try:
        accelerator = Accelerator(cpu=True)
        accelerator.prepare(model, optimizer, *schedulers, *others)
        accelerator.save_state(folder, **options)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    return folder


def tiny_llama(**changes):
    import transformers

    torch.manual_seed(0)
    settings = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": 1,
        "vocab_size": 100,
        "max_position_embeddings": 64,
        "rms_norm_eps": 1e-5,
    }
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings | changes)).eval()


def tiny_gpt2():
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=100, n_embd=64, n_layer=1, n_head=4, n_positions=48, eos_token_id=2
    )
    return transformers.GPT2LMHeadModel(config).eval()
