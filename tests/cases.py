"""Small models, data and the loop that most tests share."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.harness import gradients, weights

STAGES = [f"dp=2,zero={stage}" for stage in range(4)]


def mlp(outputs=3):
    torch.manual_seed(0)
    layers = [nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, outputs)]
    return nn.Sequential(*layers).double()


def table(rows=23):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(rows, 5, dtype=torch.float64, generator=generator)
    return TensorDataset(x, torch.randint(3, (rows,), generator=generator))


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def llama(layers=2, **settings):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=67,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        **settings,
    )
    return LlamaForCausalLM(config)


def gpt2(layers=2, dropout=0.0):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    config = GPT2Config(vocab_size=67, n_embd=32, n_layer=layers, n_head=4, **rates, **ends)
    return GPT2LMHeadModel(config)


def sentences(rows=13, width=12):
    """Rows of different lengths, padded on the right."""
    generator = torch.Generator().manual_seed(2)
    samples = []
    for _ in range(rows):
        ids = torch.randint(67, (width,), generator=generator)
        mask = torch.arange(width) < torch.randint(3, width + 1, (), generator=generator)
        labels = ids.masked_fill(~mask, -100)
        samples.append({"input_ids": ids, "attention_mask": mask.long(), "labels": labels})
    return samples


def own_loss(model, batch):
    return model(**batch).loss


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)


def training(
    make_model=mlp, loss=classify, data=table, batch_size=7, optimizer=sgd, epochs=2, plain=True
):
    """A case: shuffled epochs with a short last batch. Gives the losses, gradients and weights."""

    def case(engine):
        model = make_model()
        made = data()
        loader = made if isinstance(made, DataLoader) else DataLoader(made, batch_size, True)
        model, stepper, loader = engine.prepare(model, optimizer(model.parameters()), loader)
        losses = []
        for _ in range(epochs):
            for batch in loader:
                stepper.zero_grad()
                if plain:
                    losses.append(engine.backward(loss(model, batch)))
                else:
                    losses.append(engine.forward_backward(lambda part: loss(model, part), batch))
                stepper.step()
        return {"losses": losses, "gradients": gradients(model), "weights": weights(model)}

    return case


def language(make_model=llama, **options):
    return training(make_model, own_loss, sentences, 6, **{"epochs": 1, **options})
