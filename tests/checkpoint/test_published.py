"""What is saved opens in diffusers, peft and transformers, whichever call or command saved it."""

import copy
import json

import diffusers
import peft
import pytest
import torch
import transformers as tf
from transformers import core_model_loading as loading
from transformers.conversion_mapping import register_checkpoint_conversion_mapping

import isotrain
from isotrain.checkpoint.provenance import makings
from isotrain.errors import InputError
from isotrain.formats import open_checkpoint, published
from isotrain.formats.compare import compare
from isotrain.formats.convert import Options, convert
from isotrain.formats.tree import Lazy
from tests.checkpoint.test_weights import logits, lora, make, stored
from tests.formats.helpers import to
from tests.harness import assert_close, run_engine, run_ranks

pytestmark = pytest.mark.cpu("compares files")
LAYOUTS = ("dp=2", "dp=2,zero=3", "tp=2", "pp=2")


def dit():
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "num_layers": 2, "sample_size": 4}
    model = diffusers.DiTTransformer2DModel(**sizes, norm_num_groups=2, num_embeds_ada_norm=3)
    return model.eval()


def unet(adapted=True):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"norm_num_groups": 2, "cross_attention_dim": 4, "attention_head_dim": 2}
    model = diffusers.UNet2DConditionModel(
        **blocks, **sizes, block_out_channels=[8], layers_per_block=1, mid_block_type=None
    )
    if adapted:
        config = peft.LoraConfig(
            r=2, lora_alpha=6, target_modules=["to_q"], init_lora_weights=False
        )
        model.add_adapter(config)
    return model.eval()


def added():
    model = make("llama")
    model.add_adapter(peft.LoraConfig(init_lora_weights=False, target_modules=["q_proj"]))
    return model


def prompted():
    config = peft.PromptEncoderConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4
    )
    return peft.get_peft_model(make("llama"), config).eval()


MODELS = {
    "dit": (dit, LAYOUTS),
    "lora": (lambda: lora(0), LAYOUTS),
    "unet": (unet, LAYOUTS[1:2]),
    "added": (added, LAYOUTS[1:2]),
    "prompted": (prompted, LAYOUTS[1:2]),
    "mixtral": (lambda: make("mixtral"), LAYOUTS[1:3]),
    "vit": (lambda: make("vit"), LAYOUTS[1:2]),
}


def own_save(model, folder):
    (model.save_lora_adapter if hasattr(model, "conv_in") else model.save_pretrained)(folder)


def configs(folder):
    files = [file for file in folder.glob("*config.json") if "generation" not in file.name]
    found = {file.name: json.loads(file.read_text()) for file in files}
    for config in found.values():  # It is a set, which peft writes in any order.
        config["target_modules"] = sorted(config.get("target_modules", ()))
    return found


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each model by its library in one process, and in each layout by the three ways to save."""
    root = tmp_path_factory.mktemp("published")
    for name, (build, _) in MODELS.items():
        own_save(build(), root / name)

    def save():
        for name, (build, layouts) in MODELS.items():
            for layout in layouts:
                with isotrain.Engine(layout) as engine:
                    model, folder = engine.prepare(build()), root / f"{name}-{layout}"
                    engine.save_model(model, folder / "save_model")
                    engine.save_state(folder / "run")
                    if layout != "dp=2" or engine.is_main_process:
                        own_save(model, folder / "own")
                    if (name, layout) == ("dit", "dp=2,zero=3"):
                        copy.deepcopy(model).save_pretrained(folder / f"{engine.process_index}")
                        pipeline = diffusers.DiTPipeline(model, None, diffusers.DDIMScheduler())
                        pipeline.save_pretrained(folder / "pipeline", variant="ema")

    run_ranks(save, 2)
    return root


@pytest.mark.parametrize("name", MODELS)
def test_every_way_to_save_gives_the_librarys_own_files(saved, name):
    theirs = saved / name
    for folder in (saved / f"{name}-{layout}" for layout in MODELS[name][1]):
        ways = [folder / "save_model", folder / "own"]
        if name == "prompted":
            with pytest.raises(InputError, match=r"computed by its own code.*save_model"):
                to(folder / "run", folder / "converted", "hf")
        else:
            ways.append(to(folder / "run", folder / "converted", "hf"))
            assert compare(open_checkpoint(folder / "run"), open_checkpoint(theirs)).same
        for ours in ways:
            names = [{file.name for file in f.glob("*.safetensors")} for f in (ours, theirs)]
            assert names[0] == names[1], ours
            assert_close(stored(ours), stored(theirs), 0)
            assert configs(ours) == configs(theirs), ours


def test_diffusers_opens_shards_casts_copies_and_pipelines(saved, tmp_path):
    folder, expected = saved / "dit-dp=2,zero=3", dit().state_dict()
    sharded = to(folder / "run", tmp_path / "sharded", "hf", max_shard_bytes=4000)
    assert len(list(sharded.glob("diffusion_pytorch_model-*"))) > 2
    sources = {to(sharded, tmp_path / "joined", "hf"): None, sharded: None, folder / "1": None}
    for source, variant in (sources | {folder / "pipeline/transformer": "ema"}).items():
        opened = diffusers.DiTTransformer2DModel.from_pretrained(source, variant=variant)
        assert_close(opened.state_dict(), expected, 0)
    with isotrain.Engine() as engine:
        engine.save_model(dit(), sharded)
    assert {file.name for file in sharded.iterdir()} == {f.name for f in (saved / "dit").iterdir()}


def test_a_diffusers_adapter_keeps_its_alpha(saved, tmp_path):
    folder = saved / "unet-dp=2,zero=3"
    carried = to(to(saved / "unet", tmp_path / "between", "isotrain"), tmp_path / "back", "hf")
    for source in (folder / "save_model", to(folder / "run", tmp_path / "out", "hf"), carried):
        model = unet(adapted=False)
        file = "pytorch_lora_weights.safetensors"
        model.load_lora_adapter(source, prefix=None, weight_name=file, adapter_name="default")
        assert model.peft_config["default"].lora_alpha == 6
        assert_close(model.state_dict(), unet().state_dict(), 0)


def test_peft_opens_a_converted_run_and_a_cast_adapter(saved, tmp_path):
    make("llama").save_pretrained(tmp_path / "base")
    lora(0).save_pretrained(tmp_path / "pickled", safe_serialization=False)
    run = saved / "lora-tp=2" / "run"
    for number, (source, options) in enumerate(
        [
            (run, {"config_from": str(tmp_path / "base")}),
            (to(run, tmp_path / "copied", "isotrain"), {}),
            (saved / "lora", {"dtype": "fp64"}),
            (tmp_path / "pickled", {}),
        ]
    ):
        out = to(source, tmp_path / str(number), "hf", **options)
        assert not (out / "config.json").exists()
        opened = peft.PeftModel.from_pretrained(make("llama"), out)
        assert_close(logits(opened), logits(lora(0)), 1e-6)
    with pytest.raises(InputError, match="always one file"):
        to(run, tmp_path / "no", "hf", max_shard_bytes=10)


def test_pefts_layers_are_never_passed_off_as_a_whole_model(saved, tmp_path):
    make("llama").save_pretrained(tmp_path / "base")
    torch.save({"model": lora(0).state_dict()}, tmp_path / "run.pt")
    options = {"weights_only": True, "config_from": str(tmp_path / "base")}
    with pytest.raises(InputError, match="would leave them random"):
        to(tmp_path / "run.pt", tmp_path / "out", "hf", **options)
    report = convert(saved / "lora-tp=2/run", tmp_path / "some", Options("hf", select=["*q_proj*"]))
    assert "For from_pretrained, leave them out" in report.notes[0]


def test_a_conversion_that_keeps_the_name_and_a_second_models_config(tmp_path):
    def case(engine):
        turn = loading.WeightConverter("o_proj.weight", "o_proj.weight", [loading.Transpose(0, 1)])
        register_checkpoint_conversion_mapping("llama", [turn], overwrite=True)
        _, model = engine.prepare(make("gpt2"), make("llama"))
        engine.save_state(tmp_path / "run")
        opened = tf.AutoModelForCausalLM.from_pretrained(
            to(tmp_path / "run", tmp_path / "out", "hf", model=1)
        )
        assert_close(opened.state_dict(), model.state_dict(), 0)

    run_engine(case, "dp=1")


@pytest.mark.quick
def test_a_recorded_rearrangement_is_torchs():
    def rewrite(given):
        a, b = given["a"], given["b"]
        results = [
            *a.chunk(2, -1),
            *a.split([1, 3], 1),
            *a.unbind(1),
            *b.unbind(),
            a[-1, 1:3, -2:],
            a.view(2, 2, 2, 6).transpose(1, 2).reshape(8, 6),
            a.permute(2, 0, 1).contiguous().flatten(1).t(),
            torch.cat([a[0], b]).unsqueeze(0).squeeze(),
            torch.stack([b, a[1]], -1),
        ]
        return {str(number): result for number, result in enumerate(results)}

    tensors = {"a": torch.randn(2, 4, 6), "b": torch.randn(4, 6)}
    lazies = {name: Lazy.of(tensor) for name, tensor in tensors.items()}
    recorded = json.loads(json.dumps(makings(rewrite, tensors)))
    found = {name: published._made(making, lazies).read() for name, making in recorded.items()}
    assert_close(found, rewrite(tensors), 0)
    for computes in (
        lambda b: b + 1,
        lambda b: b[::2],
        lambda b: b.clone().mul_(2),
        torch.Tensor.half,
    ):
        assert makings(lambda given, f=computes: {"b": f(given["b"])}, tensors) is None
