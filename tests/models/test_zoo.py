import pytest
import torch
import transformers

from isotrain import InputError, models

NANO = [name for name in models.PRESETS if name.endswith("nano")]


@pytest.mark.quick
@pytest.mark.parametrize("name", NANO)
def test_every_parameter_learns(name):
    torch.manual_seed(0)
    model = models.build(name)
    batch = models.example_batch(model, 4)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    losses = []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(model(**batch).loss)
        losses[-1].backward()
        optimizer.step()
    assert all(p.grad is not None for p in model.parameters())
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.parametrize("name", NANO)
def test_builds_and_runs_on_meta_and_each_module_initialises_itself(name):
    with torch.device("meta"):
        model = models.build(name)
    assert model(**models.example_batch(model, 2)).loss.is_meta
    model.to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.detach().fill_(torch.nan)
    model.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())
    assert model(**models.example_batch(model, 2)).loss < 5


@pytest.mark.parametrize(
    ("name", "millions"),
    {
        "gpt2-small": 124,
        "gpt2-xl": 1558,
        "bert-base": 110,
        "vit-base": 87,
        "mixer-base": 60,
    }.items(),
)
def test_presets_have_the_published_sizes(name, millions):
    with torch.device("meta"):
        assert round(sum(p.numel() for p in models.build(name).parameters()) / 1e6) == millions


def load_in_order(model, tensors):
    for parameter, tensor in zip(model.parameters(), tensors, strict=True):
        parameter.detach().copy_(tensor.detach().reshape(parameter.shape))


def of(*modules):
    return [parameter for module in modules for parameter in module.parameters()]


def randomised(model):
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model.double().eval()


def test_gpt_equals_transformers():
    config = transformers.GPT2Config(vocab_size=67, n_positions=32, n_embd=32, n_layer=4, n_head=4)
    theirs = randomised(transformers.GPT2LMHeadModel(config))
    body = theirs.transformer
    tensors = of(body.wte, body.wpe)
    for block in body.h:
        tensors += of(block.ln_1)
        fused = block.attn.c_attn
        for pair in zip(fused.weight.T.chunk(3), fused.bias.chunk(3), strict=True):
            tensors += pair
        tensors += [block.attn.c_proj.weight.T, block.attn.c_proj.bias, *of(block.ln_2)]
        for layer in (block.mlp.c_fc, block.mlp.c_proj):
            tensors += [layer.weight.T, layer.bias]
    ours = models.build("gpt2-nano").double()
    load_in_order(ours, tensors + of(body.ln_f))
    batch = models.example_batch(ours, 3, 9)
    batch["labels"][0, 4:] = -100
    torch.testing.assert_close(ours(**batch).logits, theirs(**batch).logits)
    torch.testing.assert_close(ours(**batch).loss.float(), theirs(**batch).loss.float())


def test_bert_equals_transformers_with_padding():
    config = transformers.BertConfig(
        vocab_size=67,
        max_position_embeddings=32,
        hidden_size=32,
        intermediate_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
        layer_norm_eps=1e-5,
    )
    theirs = randomised(transformers.BertForMaskedLM(config))
    start, head = theirs.bert.embeddings, theirs.cls.predictions
    start.token_type_embeddings.weight.detach().zero_()
    tensors = of(start.word_embeddings, start.position_embeddings, start.LayerNorm)
    ours = models.build("bert-nano").double()
    load_in_order(ours, [*tensors, *of(theirs.bert.encoder, head.transform), head.decoder.bias])
    batch = models.example_batch(ours, 3, 9)
    batch["attention_mask"] = (torch.arange(9) < torch.tensor([[9], [4], [6]])).long()
    torch.testing.assert_close(ours(**batch).logits, theirs(**batch).logits)
    torch.testing.assert_close(ours(**batch).loss, theirs(**batch).loss)


def test_widenet_shares_all_but_its_norms():
    def size(depth):
        return sum(p.numel() for p in models.build("widenet-nano", depth=depth).parameters())

    assert size(5) - size(4) == 4 * 32


def test_mistakes_are_named():
    with pytest.raises(InputError, match="Did you mean 'gpt2-small'"):
        models.build("gpt2_small")
    with pytest.raises(InputError, match="heads=5 does not divide"):
        models.build("gpt2-nano", heads=5)
    with pytest.raises(InputError, match="context=40"):
        models.build("gpt2-nano")(torch.zeros(1, 40, dtype=torch.long))
    with pytest.raises(InputError, match=r"\(3, 8, 8\)"):
        models.build("vit-nano")(torch.zeros(1, 3, 8, 8))
