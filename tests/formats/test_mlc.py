"""Against real TVM, and against what MLC's own quantisers and model classes gave."""

import json

import numpy as np
import pytest
import torch

from isotrain.errors import InputError
from isotrain.formats import CheckpointError, open_checkpoint
from isotrain.formats.mlc import cache
from isotrain.formats.mlc.quantization import SCHEME_2023, SCHEMES, dequantize, quantize
from tests.formats.helpers import (
    assert_identical,
    read_all,
    save_hf,
    shared,
    tiny_gpt2,
    tiny_llama,
    to,
)

MODELS = {"llama": tiny_llama, "gpt2": tiny_gpt2}
TOLERANCES = {"q4f16_1": 0.12, "q4f32_1": 0.12, "q3f16_1": 0.28, "q0f16": 1e-3, "q0f32": 0}


@pytest.fixture(scope="module")
def tvm():
    pytest.importorskip("tvm.contrib.tvmjs")
    return pytest.importorskip("tvm")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, build in MODELS.items():
        model = build()
        for parameter in model.parameters():  # Norms and biases start as constants.
            torch.nn.init.normal_(parameter, std=0.05)
        model.save_pretrained(root / name)
    return root


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def stored_tensors(folder):
    tensors = cache.TensorCache(folder / "tensor-cache.json").tensors
    return {name: stored.lazy.read() for name, stored in tensors.items()}


@pytest.mark.parametrize("encoding", cache.ENCODINGS)
def test_our_cache_is_tvms_byte_for_byte(tmp_path, tvm, encoding):
    torch.manual_seed(0)
    largest = torch.finfo(torch.float32).max
    tensors = {
        "a": torch.tensor([1.00390625, 1.01171875, largest, -largest, torch.inf, -0.0]),
        "b": torch.randn(3, 5).half(),
        **{
            f"c{i}": torch.full((mib << 20,), i, dtype=torch.uint8)
            for i, mib in enumerate([15, 15, 17, 3])
        },
    }
    ours = to(save_hf(tmp_path / "in", tensors), tmp_path / "ours", "mlc", encoding=encoding)
    theirs, metadata = tmp_path / "theirs", open_checkpoint(ours)._cache.metadata
    arrays = {name: tensors[name].numpy() for name in open_checkpoint(tmp_path / "in").tensors}
    tvm.contrib.tvmjs.dump_tensor_cache(arrays, str(theirs), encoding, metadata, 32, False)
    names = ["tensor-cache.json", *(f"params_shard_{number}.bin" for number in range(3))]
    assert all((ours / name).read_bytes() == (theirs / name).read_bytes() for name in names)
    assert (ours / "ndarray-cache.json").read_bytes() == (ours / names[0]).read_bytes()
    loaded, _ = tvm.contrib.tvmjs.load_tensor_cache(str(ours), tvm.cpu())
    assert_identical(read_all(theirs), {n: torch.from_numpy(a.numpy()) for n, a in loaded.items()})


def test_tvms_native_loader_takes_an_export(saved, tmp_path, tvm):
    out = to(saved / "llama", tmp_path / "out", "mlc", quantize="q4f16_1")
    tvm.get_global_func("vm.builtin.tensor_cache.load")(str(out), 1, 0)
    get, expected = tvm.get_global_func("vm.builtin.tensor_cache.get"), stored_tensors(out)
    assert_identical({name: torch.from_numpy(get(name).numpy()) for name in expected}, expected)
    tvm.get_global_func("vm.builtin.tensor_cache.clear")()


@pytest.mark.quick
def test_quantisers_match_mlcs_bit_for_bit():
    vectors = {k: torch.from_numpy(v) for k, v in np.load(shared("mlc/quant_vectors.npz")).items()}
    found = {}
    for name in ("q4f16_1", "q4f32_1", "q3f16_1"):
        pair = quantize(vectors["input"], SCHEMES[name])
        found[f"{name}.q_weight"], found[f"{name}.q_scale"] = pair
    pair = quantize(vectors["legacy.input"], SCHEME_2023)
    found["legacy.q_weight"], found["legacy.scale_min"] = pair
    found["legacy.decoded"] = dequantize(*pair, SCHEME_2023)
    assert_identical(found, {k: v for k, v in vectors.items() if not k.endswith("input")})


@pytest.mark.quick
def test_codes_by_hand():
    weight = torch.zeros(2, 33)
    weight[0, :4] = torch.tensor([-14, 14, 1, 3])  # The last two are ties, 7.5 and 8.5.
    words, scales = quantize(weight, SCHEMES["q4f16_1"])
    assert words[0].tolist() == [0x777788E0, 0x77777777, 0x77777777, 0x77777777, 0, 0, 0, 0]
    assert scales.tolist() == [[2, 0], [0, 0]]
    assert dequantize(words, scales, SCHEMES["q4f16_1"])[0, :5].tolist() == [-14, 14, 2, 2, 0]


def test_the_packer_rederives_llama_7b():
    shards = json.loads(shared("mlc/llama7b/ndarray-cache.json").read_text())["records"]
    sizes = {record["name"]: record["nbytes"] for shard in shards for record in shard["records"]}
    packed = cache.pack({f"param_{i}": sizes[f"param_{i}"] for i in range(len(sizes))})
    assert len(packed) == 132
    assert packed == [[record["name"] for record in shard["records"]] for shard in shards]


def test_an_index_alone(ckpt):
    index = shared("mlc/llama7b/ndarray-cache.json")
    facts = ckpt("inspect", index, "--json").json
    assert (facts["tensor_count"], facts["bytes"]) == (327, 4_214_505_472)
    assert (facts["scheme"], facts["parameters"]) == ("q4f32_1 (2023)", 6_738_415_616)
    result = ckpt("check", index, "--json")
    assert result.code == 1
    assert result.json["problems"] == [
        f"{index.parent}/params_shard_{number}.bin: is missing." for number in range(132)
    ]


@pytest.mark.parametrize("scheme", ["q4f16_1", "q4f32_1", "q3f16_1", "q0f16"])
@pytest.mark.parametrize("model", MODELS)
def test_names_shapes_and_config_are_mlcs(saved, tmp_path, model, scheme):
    theirs = json.loads(
        shared(f"mlc/{model}_params.json").read_text().replace('"vocab_size",', "100,")
    )
    out = to(saved / model, tmp_path / "out", "mlc", quantize=scheme)
    ours = [[n, list(t.shape), str(t.dtype)[6:]] for n, t in stored_tensors(out).items()]
    assert ours == theirs[scheme]
    config = json.loads((out / "mlc-chat-config.json").read_text())
    assert (config["model_type"], config["quantization"]) == (model, scheme)
    common = config["model_config"].keys() & theirs["model_config"].keys()
    assert len(common) >= 10
    assert all(config["model_config"][key] == theirs["model_config"][key] for key in common)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("model", MODELS)
def test_reading_an_export_restores_the_model(saved, tmp_path, ckpt, model, scheme):
    out, original = tmp_path / "out", read_all(saved / model)
    report = ckpt("convert", saved / model, out, "--to", "mlc", "--quantize", scheme, "--json").json
    restored = read_all(out)
    assert restored.keys() == original.keys()
    errors = [
        (restored[name].float() - t).norm().item() / t.norm().item() for name, t in original.items()
    ]
    assert max(errors) <= TOLERANCES[scheme]
    assert report["quantization"]["worst_relative_error"] == pytest.approx(max(errors), rel=0.05)
    box = (slice(3, 20), slice(5, 45))
    for name in (name for name, tensor in restored.items() if tensor.dim() == 2):
        assert torch.equal(open_checkpoint(out).read(name, box), restored[name][box])
    if SCHEMES[scheme].bits:
        (out / "mlc-chat-config.json").unlink()
        assert_identical(read_all(out), restored)


def test_rows_are_joined_and_transposed_as_mlc_does(saved, tmp_path):
    ours = stored_tensors(to(saved / "llama", tmp_path / "llama", "mlc", quantize="q0f32"))
    theirs = read_all(saved / "llama")
    for joined, parts in (("self_attn.qkv", ["q", "k", "v"]), ("mlp.gate_up", ["gate", "up"])):
        module = f"model.layers.0.{joined.split('.')[0]}"
        expected = torch.cat([theirs[f"{module}.{part}_proj.weight"] for part in parts])
        assert torch.equal(ours[f"model.layers.0.{joined}_proj.weight"], expected)
    ours = stored_tensors(to(saved / "gpt2", tmp_path / "gpt2", "mlc", quantize="q0f32"))
    theirs, square = read_all(saved / "gpt2"), "transformer.h.0.attn.c_proj.weight"
    assert torch.equal(ours[square], theirs[square].T)
    assert torch.equal(ours["lm_head.weight"], theirs["transformer.wte.weight"])


@pytest.mark.parametrize("name", ["llama3", "gpt2"])
def test_config_json_is_rebuilt_from_mlcs(tmp_path, name):
    rope = {
        "rope_type": "llama3",
        "rope_theta": 50.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 16,
    }
    changes = {"rope_parameters": rope, "tie_word_embeddings": True, "head_dim": 8}
    model = tiny_gpt2() if name == "gpt2" else tiny_llama(**changes)
    model.save_pretrained(tmp_path / "in")
    out = to(tmp_path / "in", tmp_path / "out", "mlc", quantize="q0f32")
    (out / "config.json").unlink()  # MLC's own folders have none.
    loaded = type(model).from_pretrained(to(out, tmp_path / "back", "hf"))
    tokens = torch.arange(20).view(1, -1)
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


def test_gpt2_as_the_hub_stores_it(saved, tmp_path):
    original = read_all(saved / "gpt2")
    bare = {name.removeprefix("transformer."): tensor for name, tensor in original.items()}
    source = save_hf(tmp_path / "in", bare | {"h.0.attn.bias": torch.ones(1, 1, 48, 48)})
    with pytest.raises(InputError, match="--config-from"):
        to(source, tmp_path / "out", "mlc", quantize="q0f32")
    out = to(source, tmp_path / "out", "mlc", quantize="q0f32", config_from=str(saved / "gpt2"))
    assert_identical(read_all(out), original)


def test_the_2023_scheme_with_numbered_tensors(tmp_path):
    original = tiny_llama(num_hidden_layers=2).state_dict()
    order = [["model.embed_tokens"]]
    for layer in ("model.layers.0", "model.layers.1"):
        order += [
            [f"{layer}.self_attn.{x}_proj" for x in "qkv"],
            [f"{layer}.self_attn.o_proj"],
            [f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"],
            [f"{layer}.mlp.down_proj"],
            [f"{layer}.input_layernorm"],
            [f"{layer}.post_attention_layernorm"],
        ]
    stored = []
    for modules in [*order, ["model.norm"], ["lm_head"]]:
        weight = torch.cat([original[f"{module}.weight"].normal_() for module in modules])
        stored += quantize(weight, SCHEME_2023) if weight.dim() == 2 else [weight]
    stored += [torch.ones(8, 16), torch.zeros(8, 16)]
    source = save_hf(tmp_path / "in", {f"param_{i}": tensor for i, tensor in enumerate(stored)})
    out = to(source, tmp_path / "out", "mlc")
    (out / "tensor-cache.json").unlink()
    restored = read_all(out)
    assert restored.keys() == original.keys()
    assert all((restored[name] - t).norm() < 0.1 * t.norm() for name, t in original.items())


def test_an_unknown_model_keeps_its_names_and_an_unknown_scheme_is_refused(tmp_path, ckpt):
    words, scales = quantize(torch.randn(4, 64), SCHEMES["q4f16_1"])
    source = save_hf(tmp_path / "in", {"x.q_weight": words, "x.q_scale": scales})
    out = to(source, tmp_path / "out", "mlc")
    assert_identical(read_all(out), {"x.weight": dequantize(words, scales, SCHEMES["q4f16_1"])})
    assert "keep MLC's names" in ckpt("convert", out, tmp_path / "hf", "--to", "hf").err
    (out / "mlc-chat-config.json").write_text('{"quantization": "q4f16_awq"}')
    assert "q4f16_awq" in ckpt("inspect", out).out
    with pytest.raises(CheckpointError, match="uses q4f16_awq"):
        to(out, tmp_path / "back", "hf")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "not for 'bert'"),
        ({"hidden_act": "gelu"}, "computes only 'silu'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "no 'yarn' rope"),
        ({"num_hidden_layers": 2}, "which the weights lack"),
        ({"num_hidden_layers": 10**9}, "the limit is"),
        ({"intermediate_size": 64}, "config.json implies"),
    ],
)
def test_what_mlc_would_compute_differently_is_refused(saved, tmp_path, changes, message):
    source = to(saved / "llama", tmp_path / "in", "hf")
    edit_json(source / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        to(source, tmp_path / "out", "mlc", quantize="q4f16_1")


@pytest.mark.parametrize("scheme", ["q4f16_1", "q0f16"])
def test_weights_beyond_float16_are_refused(saved, tmp_path, scheme):
    tensors = read_all(saved / "llama")
    tensors["lm_head.weight"][3, 3] = 1e6
    source, config = save_hf(tmp_path / "in", tensors), str(saved / "llama")
    with pytest.raises(InputError, match=r"lm_head.weight.*too large"):
        to(source, tmp_path / "out", "mlc", quantize=scheme, config_from=config)


def test_the_tokenizer_and_its_chat_template(saved, tmp_path):
    source = to(saved / "llama", tmp_path / "in", "hf")
    begin = {"single": [{"SpecialToken": {"id": "<s>"}}], "special_tokens": {"<s>": {"ids": [1]}}}
    tokenizer = {"decoder": {"type": "ByteLevel"}, "post_processor": begin}
    (source / "tokenizer.json").write_text(json.dumps(tokenizer))
    (source / "chat_template.jinja").write_text("<|im_start|>{{ m.role }}...<|im_end|>")
    out = to(source, tmp_path / "out", "mlc", quantize="q4f16_1")
    config = json.loads((out / "mlc-chat-config.json").read_text())
    assert config["tokenizer_files"] == ["tokenizer.json"]
    assert (out / "tokenizer.json").exists()
    assert config["tokenizer_info"]["token_postproc_method"] == "byte_level"
    template = config["conv_template"]
    assert (template["roles"]["user"], template["seps"]) == ("<|im_start|>user", ["<|im_end|>\n"])
    assert (template["system_prefix_token_ids"], template["stop_token_ids"]) == ([1], [2])
    # What MLC's C++ cannot do without: cpp/json_ffi/conv_template.cc, cpp/serve/{config,model}.cc.
    required = [
        (template, str, "system_template system_message role_content_sep role_empty_sep"),
        (template, list, "messages seps stop_str stop_token_ids"),
        (template, bool, "add_role_after_system_message"),
        (template, dict, "roles"),
        (config, str, "model_type"),
        (config, int, "vocab_size prefill_chunk_size"),
        (config["model_config"], int, "vocab_size prefill_chunk_size max_batch_size"),
    ]
    for section, kind, keys in required:
        assert {type(section[key]) for key in keys.split()} == {kind}
