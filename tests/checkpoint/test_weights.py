"""Weights going out to, and coming in from, Hugging Face folders. transformers is the judge."""

import copy
import json
import resource

import peft
import pytest
import safetensors.torch
import torch
import transformers as tf
from torch import nn
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import Transpose, WeightConverter

import isotrain
from isotrain.errors import InputError, IsotrainError, IsotrainWarning
from isotrain.formats.safetensors_file import SafetensorsFile
from tests.checkpoint.runs import Net
from tests.harness import assert_close, run_engine, run_ranks, weights

SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2}
TEXT = {**SMALL, "vocab_size": 33, "num_key_value_heads": 2}
GPT2 = {"vocab_size": 33, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 8}
FAMILIES = {
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**TEXT, tie_word_embeddings=True)),
    "gpt2": lambda: tf.GPT2LMHeadModel(tf.GPT2Config(**GPT2, bos_token_id=0, eos_token_id=0)),
    "bert": lambda: tf.BertForMaskedLM(tf.BertConfig(**SMALL, vocab_size=33)),
    "mixtral": lambda: tf.MixtralForCausalLM(tf.MixtralConfig(**TEXT, num_local_experts=12)),
    "vit": lambda: tf.ViTForImageClassification(tf.ViTConfig(**SMALL, image_size=8, patch_size=4)),
}


def make(family, seed=0):
    torch.manual_seed(seed)
    return FAMILIES[family]().eval()


def logits(model):
    image = torch.linspace(0, 1, 192).view(1, 3, 8, 8)
    given = image if model.config.model_type == "vit" else torch.arange(8)[None]
    return model(given.to(model.device)).logits


def stored(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: t for file in files for name, t in safetensors.torch.load_file(file).items()}


def test_exports_are_what_save_pretrained_writes_and_load_back(tmp_path):
    models = {family: (make(family), make(family, seed=1)) for family in FAMILIES}
    for family, (model, _) in models.items():
        copy.deepcopy(model).save_pretrained(tmp_path / f"{family}-theirs", max_shard_size=9000)

    def case():
        for family, (model, other) in models.items():
            expected = weights(model)
            engine = isotrain.Engine("zero=3")
            model, other = engine.prepare(model, other)
            engine.save_model(model, tmp_path / family)
            engine.load_weights(other, tmp_path / f"{family}-theirs")
            whole = engine.get_state_dict(other)
            assert_close(whole, expected if engine.is_main_process else {}, 0)
            assert all(type(tensor) is torch.Tensor for tensor in whole.values())

    run_ranks(case, 3)
    for family, (model, _) in models.items():
        ours, theirs = tmp_path / family, tmp_path / f"{family}-theirs"
        assert_close(stored(ours), stored(theirs), 0)
        for config in theirs.glob("*config.json"):
            assert json.loads((ours / config.name).read_text()) == json.loads(config.read_text())
        opened, report = type(model).from_pretrained(ours, output_loading_info=True)
        assert not any(report.values()), family
        assert_close(logits(opened), logits(model), 1e-6)


def test_a_rank_reads_only_the_bytes_and_the_experts_that_it_holds(tmp_path):
    model = make("mixtral")
    model.save_pretrained(tmp_path)

    def case(engine):
        prepared, read, sizes = engine.prepare(model), SafetensorsFile.read, []

        def spy(*arguments):
            sizes.append((tensor := read(*arguments)).nbytes)
            return tensor

        SafetensorsFile.read = spy
        engine.load_weights(prepared, tmp_path)
        return sum(sizes)

    total = sum(tensor.nbytes for tensor in model.state_dict().values())
    assert all(size < 0.45 * total for size in run_engine(case, "dp=3,zero=3"))


def test_a_conversion_that_keeps_the_name_applies_to_exports_and_not_to_checkpoints(tmp_path):
    def case(engine):
        name = "o_proj.weight"
        transposed = WeightConverter(name, name, operations=[Transpose(0, 1)])
        register_checkpoint_conversion_mapping("llama", [transposed], overwrite=True)
        model = engine.prepare(make("llama"))
        engine.save_model(model, tmp_path / "out")
        engine.save_state(tmp_path / "run")
        square = "model.layers.0.self_attn.o_proj.weight"
        assert_close(stored(tmp_path / "out")[square].T, model.state_dict()[square], 0)
        for source in ("out", "run"):
            engine.load_weights(other := make("llama", 1), tmp_path / source)
            assert_close(weights(other), weights(model), 0)

    run_engine(case, "dp=1")


def test_a_base_models_prefix_is_added_or_removed(tmp_path):
    model = make("gpt2")
    model.save_pretrained(tmp_path / "with")
    # As distilgpt2 and gpt2 are published: no prefix, no head, and attention masks left in.
    published = {**model.transformer.state_dict(), "h.0.attn.bias": torch.ones(1, 1, 8, 8)}
    safetensors.torch.save_file(published, tmp_path / "without.safetensors")

    def case(engine):
        full, base = engine.prepare(make("gpt2", 1), make("gpt2", 2).transformer)
        engine.load_weights(full, tmp_path / "without.safetensors")
        engine.load_weights(base, tmp_path / "with")
        assert_close(weights(full), model.state_dict(), 0)
        assert_close(weights(base), model.transformer.state_dict(), 0)

    run_engine(case, "dp=2,zero=3")


def test_weights_that_do_not_fit_are_listed_and_change_nothing(tmp_path):
    good = {name: tensor.clone() for name, tensor in Net().state_dict().items()}
    lacking = {name: tensor for name, tensor in good.items() if name != "norm.bias"}
    files = {
        "misshapen": {**lacking, "never_used": torch.zeros(4), "stray": torch.zeros(1)},
        "untied": {**good, "head.weight": good["head.weight"] + 1},
        "longer": {**good, "blocks.2.0.bias": torch.zeros(7)},
        "lacking": lacking,
    }
    for name, tensors in files.items():
        safetensors.torch.save_file(tensors, tmp_path / f"{name}.safetensors")

    def case(engine):
        model = engine.prepare(Net())
        before = weights(model)
        for name, message in {
            "misshapen": r"(?s)never_used: float32\[4\] stored, float32\[3\].*norm.bias.*stray",
            "untied": "different values for embed.weight and head.weight",
            "lacking": r"(?s)norm.bias.*strict=False",
            "absent": "does not exist",
        }.items():
            with pytest.raises(InputError, match=message):
                engine.load_weights(model, tmp_path / f"{name}.safetensors")
        assert_close(weights(model), before, 0)
        missing = engine.load_weights(model, tmp_path / "lacking.safetensors", strict=False)
        assert missing == ["norm.bias"]
        assert_close(weights(model), good, 0)
        with pytest.warns(IsotrainWarning, match=r"blocks\.2\.0\.bias"):
            engine.load_weights(model, tmp_path / "longer.safetensors")

    run_engine(case, "dp=2,zero=3")


def test_saving_again_replaces_the_weights_and_nothing_else(tmp_path):
    model = make("llama")
    make("llama", 1).save_pretrained(tmp_path, max_shard_size=5000)
    (tmp_path / "tokenizer.json").write_text("{}")

    def case(engine):
        prepared, old = engine.prepare(model), sorted(tmp_path.iterdir())
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, resource.RLIM_INFINITY))
        with pytest.raises(IsotrainError, match="File too large"):
            engine.save_model(prepared, tmp_path)
        assert not engine.is_main_process or sorted(tmp_path.iterdir()) == old
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        engine.save_model(prepared, tmp_path)

    run_engine(case, "dp=2,zero=3")
    left = {path.name for path in tmp_path.iterdir()}
    assert left == {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    assert_close(logits(tf.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model), 1e-6)


def test_a_plain_module_and_a_checkpoint_give_their_weights_too(tmp_path):
    def case(engine):
        model, other = engine.prepare(Net(), Net())
        engine.save_model(model, tmp_path / "out")
        engine.save_state(tmp_path / "run")
        with pytest.warns(IsotrainWarning, match="2 models that fit, and the first was loaded"):
            engine.load_weights(other, tmp_path / "run")
        assert_close(weights(other), weights(model), 0)
        engine.load_weights(other, tmp_path / "run", strict=False)
        return weights(model)

    expected, plain = run_engine(case, "dp=2,zero=3")[0], Net()
    plain.load_state_dict(stored(tmp_path / "out"))
    assert_close(plain.state_dict(), expected, 0)


def test_a_model_built_on_the_meta_device_is_loaded_shard_by_shard(tmp_path):
    model = make("llama")
    model.save_pretrained(tmp_path)

    def case(engine):
        with torch.device("meta"):
            empty = make("llama")
        empty = engine.prepare(empty)
        engine.load_weights(empty, tmp_path)
        return logits(empty).detach()

    assert_close(run_engine(case, "dp=2,zero=3"), [logits(model)] * 2, 1e-6)


def lora(seed):
    config = peft.LoraConfig(init_lora_weights=False, modules_to_save=["norm"], lora_alpha=64)
    return peft.get_peft_model(make("llama", seed), config).eval()


def test_adapters_are_saved_alone_and_loaded_over_a_base_model(tmp_path):
    model = lora(0)
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name:
            nn.init.normal_(parameter)
    model.save_pretrained(tmp_path / "theirs")
    make("llama").save_pretrained(tmp_path / "base")

    def case(engine):
        ours, other = engine.prepare(model, lora(1))
        engine.save_model(ours, tmp_path / "ours")
        engine.load_weights(other, tmp_path / "base")
        engine.load_weights(other, tmp_path / "ours")
        assert_close(weights(other), weights(ours), 0)

    run_engine(case, "dp=2,zero=3")
    assert_close(stored(tmp_path / "ours"), stored(tmp_path / "theirs"), 0)
    opened = peft.PeftModel.from_pretrained(make("llama"), tmp_path / "ours")
    assert_close(logits(opened), logits(model), 1e-6)


def test_quantised_weights_are_not_taken_without_their_scales(tmp_path):
    codes = torch.ones(2, 2).to(torch.float8_e4m3fn)
    tensors = {"weight": codes, "weight_scale_inv": torch.tensor(0.01)}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")

    def case(engine):
        model = engine.prepare(nn.Linear(2, 2, bias=False))
        with pytest.raises(InputError, match="weight means nothing without weight_scale_inv"):
            engine.load_weights(model, tmp_path, strict=False)

    run_engine(case, "dp=1")
