import dataclasses
import json

import pytest

from isotrain import InputError, Layout, Precision
from isotrain.config import Config, Launch, Loop, accelerate
from tests.config.test_files import sample

quick = pytest.mark.quick


@quick
def test_accelerate_sample(read):
    config = read(*sample("accelerate_fsdp.yaml"))
    assert config == Config(
        layout=Layout(zero=3, replicas=2, recompute="full"),
        precision=Precision("bf16"),
        launch=Launch(
            processes=8,
            hosts=2,
            host_rank=1,
            main_address="10.0.0.1",
            main_port=29500,
            gpu_ids=(0, 1, 2, 3),
        ),
    )
    assert config.without_effect == ("debug", "fsdp_config.fsdp_auto_wrap_policy")


@quick
@pytest.mark.parametrize("no", ["no", "NO", "'no'", "false"])
def test_no_is_a_word(read, no):
    config = read(f"distributed_type: {no}\nmixed_precision: {no}\ngpu_ids: all")
    assert config == Config(precision=Precision(), launch=Launch(processes=1))


@quick
@pytest.mark.parametrize(
    ("kind", "section", "layout"),
    [
        ("FSDP", "", "zero=3"),
        ("FSDP", "fsdp_config: {fsdp_sharding_strategy: 2}", "zero=2"),
        ("FSDP", "fsdp_config: {sharding_strategy: no_shard}", "zero=0"),
        ("FSDP", "fsdp_config: {fsdp_reshard_after_forward: SHARD_GRAD_OP}", "zero=2"),
        ("FSDP", "fsdp_config: {fsdp_version: 2, fsdp_reshard_after_forward: false}", "zero=2"),
        ("FSDP", "fsdp_config: {fsdp_offload_params: true}", "zero=3,offload=cpu"),
        (
            "FSDP",
            "parallelism_config: {parallelism_config_dp_replicate_size: 2, dp_shard_size: 4, "
            "parallelism_config_tp_size: 2, parallelism_config_cp_size: 2}",
            "dp=8,zero=3,replicas=2,tp=2,cp=2",
        ),
        ("FSDP", "parallelism_config: {dp_replicate_size: 2, dp_shard_size: 1}", "dp=2,zero=0"),
        ("TP", "tp_config: {tp_size: 2}", "tp=2"),
        ("DEEPSPEED", "deepspeed_config: {}", "zero=2"),
        (
            "DEEPSPEED",
            "deepspeed_config: {zero_stage: 3, offload_optimizer_device: nvme}",
            "zero=3,offload=disk",
        ),
        (
            "MEGATRON_LM",
            "megatron_lm_config: {megatron_lm_tp_degree: 2, megatron_lm_pp_degree: 2, "
            "megatron_lm_num_micro_batches: 4, megatron_lm_sequence_parallelism: true, "
            "megatron_lm_recompute_activations: true, megatron_lm_use_distributed_optimizer: true}",
            "zero=1,tp=2,sp=true,pp=2,micro=4,recompute=selective",
        ),
    ],
)
def test_accelerate_sections(read, kind, section, layout):
    assert read(f"distributed_type: {kind}\n{section}").layout == Layout.parse(layout)


@quick
def test_section_of_another_distributed_type_is_listed(read):
    config = read("distributed_type: MULTI_CPU\nfsdp_config: {fsdp_version: 2, min_num_params: 1}")
    assert (config, config.without_effect) == (Config(cpu=True), ("fsdp_config",))


def test_no_key_that_accelerate_writes_is_refused(read, project):
    from accelerate.commands.config.config_args import ClusterConfig
    from accelerate.commands.launch import launch_command_parser
    from accelerate.utils import write_basic_config

    assert {field.name for field in dataclasses.fields(ClusterConfig)} <= {*accelerate.KEYS.valid}
    options = vars(launch_command_parser().parse_args(["train.py"]))
    for section in accelerate.KEYS.sections:
        keys = [name for name in options if name.startswith(section.removesuffix("config"))]
        config = read(json.dumps({"distributed_type": "MULTI_CPU", section: dict.fromkeys(keys)}))
        assert config == Config(cpu=True)
    write_basic_config("bf16", str(project / "basic.json"))
    assert read((project / "basic.json").read_text()).precision == Precision("bf16")


@quick
def test_deepspeed_sample(read):
    config = read(*sample("deepspeed.json"))
    assert config == Config(
        layout=Layout(zero=2, offload="cpu"),
        precision=Precision(
            "fp16", weights="half", initial_scale=4096, growth_interval=500, hysteresis=2
        ),
        loop=Loop(gradient_accumulation_steps=4, gradient_clipping=0.5),
    )
    assert config.without_effect == (
        "train_batch_size",
        "zero_optimization.offload_optimizer.pin_memory",
        "zero_optimization.reduce_bucket_size",
    )
    assert config.deepspeed == json.loads(sample("deepspeed.json")[0])


@quick
def test_deepspeed_comments_tabs_and_trailing_commas(read):
    text = """// stage 3
    {\t/* it's "fine",
       really */ "zero_optimization":{"stage":"3",},
    \t"tensorboard": {"output_path": "s3://logs/*a*/#1\\ud83d\\ude00"}, // kept
    }"""
    config = read(text, "ds.json")
    assert config.layout == Layout(zero=3)
    assert config.deepspeed["tensorboard"]["output_path"] == "s3://logs/*a*/#1\N{GRINNING FACE}"


@quick
@pytest.mark.parametrize(
    ("settings", "precision"),
    [
        ({"bfloat16": {"enabled": "true"}}, "bf16,weights=half"),
        (
            {"bf16": {"enabled": True}, "torch_autocast": {"enabled": True, "dtype": "bfloat16"}},
            "bf16,weights=half",
        ),
        ({"fp16": {"enabled": False}}, "fp32"),
        ({"fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"}}, None),
        ({"torch_autocast": {"enabled": True, "dtype": "torch.bfloat16"}}, "bf16"),
        (
            {"torch_autocast": {"enabled": True, "dtype": "half"}},
            "fp16,growth_interval=1000,hysteresis=2",
        ),
        (
            {"fp16": {"enabled": True, "loss_scale": 128}},
            "fp16,weights=half,initial_scale=128,min_scale=128,max_scale=128",
        ),
    ],
)
def test_deepspeed_precision(read, settings, precision):
    config = read(json.dumps(settings), "ds.json")
    assert config.precision == (precision and Precision.parse(precision))


@quick
@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ('{"zero_optimization": {"stage": 1}}', 1.0),
        ('{"gradient_clipping": "auto"}', 1.0),
        ('{"gradient_clipping": 0}', None),
        ("deepspeed_config: {zero_stage: 1}", 1.0),
        ("deepspeed_config: {gradient_clipping: none}", None),
    ],
)
def test_deepspeed_clips_unless_it_is_told_not_to(read, text, limit):
    assert read(text).loop.gradient_clipping == limit


@quick
def test_accumulation_that_only_the_batch_sizes_imply_is_listed(read):
    sizes = {"train_batch_size": 64, "train_micro_batch_size_per_gpu": 4}
    assert "gradient_accumulation_steps" in read(json.dumps(sizes)).without_effect[-1]
    assert read(json.dumps(sizes | {"gradient_accumulation_steps": 2})).without_effect == (*sizes,)


@quick
def test_accelerate_fills_deepspeeds_auto_values(read):
    own = {
        "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": "auto"},
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": 1.0,
    }
    read(json.dumps(own), "ds.json")
    start = "distributed_type: DEEPSPEED\nmixed_precision: bf16\ndeepspeed_config:\n"
    start += "  deepspeed_config_file: ds.json\n"
    assert read(start + "  zero_stage: 1\n  gradient_accumulation_steps: 3") == Config(
        layout=Layout(zero=1),
        precision=Precision("bf16", weights="half"),
        loop=Loop(gradient_accumulation_steps=3, gradient_clipping=1.0),
    )
    with pytest.raises(InputError, match=r"ds\.json.*gradient_clipping: 1\.0 here.*say 2\.0"):
        read(start + "  gradient_clipping: 2")


@quick
def test_colossalai_sample(read):
    config = read(*sample("colossalai.txt"))
    assert config == Config(
        layout=Layout(tp=8, tp_mode="2.5d", depth=2, pp=2, micro=4),
        precision=Precision("fp16", weights="half", growth_interval=1000, hysteresis=2),
        loop=Loop(gradient_accumulation_steps=2, gradient_clipping=1.0),
    )
    assert config.without_effect == ("model",)


@quick
@pytest.mark.parametrize(
    ("text", "layout", "precision"),
    [
        ("parallel = {'tensor': {'size': 4, 'mode': 'sequence'}}", "cp=4", None),
        ("parallel = dict(pipeline=dict(size=1), tensor=dict(size=1, mode=None))", None, None),
        ("parallel = dict(moe=dict(size=2))", "ep=2", None),
        ("fp16 = dict(mode=AMP_TYPE.TORCH, init_scale=2.**8)", None, "fp16,initial_scale=256"),
        (
            "fp16 = dict(mode=colossalai.amp.AMP_TYPE.APEX, opt_level='O2')",
            None,
            "fp16,weights=half",
        ),
        (
            "zero = dict(level=3, offload_optimizer_config=dict(device='nvme'))",
            "zero=3,offload=disk",
            "fp16,weights=half,initial_scale=1,max_scale=1",
        ),
        (
            "zero = dict(level=2, dynamic_loss_scale=True)",
            "zero=2",
            "fp16,weights=half,initial_scale=4294967296,growth_interval=1000",
        ),
        (
            "from colossalai.zero.shard_utils import TensorShardStrategy\n"
            "zero = dict(\n"
            "  model_config=dict(shard_strategy=TensorShardStrategy(), "
            "tensor_placement_policy='cpu'),\n"
            "  optimizer_config=dict(initial_scale=2**5, gpu_margin_mem_ratio=0.8))",
            "zero=3,offload=cpu",
            "fp16,weights=half,initial_scale=32,growth_interval=1000,hysteresis=2",
        ),
        ("parallel = dict(data=1, tensor=dict(size=2, mode='1d'))", "tp=2", None),
        (
            "model = dict(type=make(), sizes=[8, 2])\n"
            "parallel = dict(pipeline=model['sizes'][-1])\n"
            "NUM_MICRO_BATCHES = 2 * parallel['pipeline']",
            "pp=2,micro=4",
            None,
        ),
    ],
)
def test_colossalai_settings(read, text, layout, precision):
    config = read(text, "config.py")
    assert config.layout == (layout and Layout.parse(layout))
    assert config.precision == (precision and Precision.parse(precision))


@quick
@pytest.mark.parametrize(
    ("name", "text", "listed"),
    [
        (
            "a.json",
            '{"_comment": "", "_fp16": {}, "method": 1, "gradient_checkpointing": 1, "bf16": {}}',
            "_comment _fp16 method gradient_checkpointing",
        ),
        (
            "a.yaml",
            "deepspeed_config: {offload_param_device: cpu, reduce_dtype: bf16}",
            "deepspeed_config.offload_param_device deepspeed_config.reduce_dtype",
        ),
        (
            "a.yaml",
            "fsdp_config: {fsdp_limit_all_gathers: true}\nfp8_config: {margn: 1}",
            "fsdp_config.fsdp_limit_all_gathers fp8_config",
        ),
        (
            "a.py",
            "parallel = dict(data=4, note=f())\nzero = dict(level=2, dynamic_loss_args=dict())",
            "parallel.data parallel.note zero.dynamic_loss_args",
        ),
    ],
)
def test_keys_that_their_own_tool_ignores_are_listed(read, name, text, listed):
    assert read(text, name).without_effect == tuple(listed.split())


@quick
def test_python_config_is_never_run(read, project):
    config = read("open('ran', 'w')\nnote = open('ran', 'w')\nclip_grad_norm = 2", "config.py")
    assert config.loop.gradient_clipping == 2
    assert not (project / "ran").exists()


@quick
@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "distributed_type: XLA", "TPU"),
        ("a.yaml", "distributed_type: MULTI_XPU", "MULTI_XPU is not supported"),
        ("a.yaml", "compute_environment: AMAZON_SAGEMAKER\nregion: x", "SageMaker"),
        ("a.yaml", "distributed_type: MULTIGPU", "Did you mean 'multi_gpu'"),
        ("a.yaml", "fsdp_config:\n  fsdp_ofload_params: 1", "line 2.*'fsdp_offload_params'"),
        ("a.yaml", "use_cpu: no\nnum_gpus: 2", "line 2.*unknown key"),
        ("a.yaml", "deepspeed_config:\n  zero_stages: 1", "line 2.*'zero_stage'"),
        ("a.yaml", "megatron_lm_config: {megatron_tp_degree: 2}", "'megatron_lm_tp_degree'"),
        ("a.yaml", "gradient_clipping: 1\noptimizer: {}\nworkers: 2", "line 3.*unknown key"),
        ("a.json", '{"bf16": {}, "gradient_clipping": 1, "layout": "tp=2"}', "layout: unknown"),
        ("a.json", '{"bf16": {}, "Zero_Optimisation": {}}', "'zero_optimization'"),
        ("a.json", '{"zero_optimization": {}, "bp16": {}}', "Did you mean '(bf|fp)16'"),
        ("a.json", '{"bf16": {"enabled": 1}, "torch_autocast": {"enabled": 1}}', "differs"),
        ("a.py", "a = dict(b=2)\nparallel = dict(pipeline=a['c'])", "line 2.*does not exist"),
        ("a.py", "zero = dict(optimizer_config=dict(initial_scale=f()))", "never runs"),
        ("a.py", "zero = dict(cpu_offload=True)", "level is missing"),
        ("a.yaml", "deepspeed_config: {deepspeed_config_file: x.json}", "no file.*x.json"),
        (
            "a.json",
            '{"zero_optimization": {\n/*\n*/"offload_param": {\n"devise": "cpu"}}}',
            "line 4: zero_optimization.offload_param.devise.*'device'",
        ),
        ("a.json", '{"optimizer": {"params": {"beta": 1}}}', "'betas'"),
        ("a.json", '{"zero_optimization": {"stage": 4}}', "0 to 3"),
        ("a.json", '{"fp16": {"enabled": true}, "bf16": {"enabled": true}}', "Enable one"),
        ("a.json", "\n", "is empty"),
        ("a.json", '{"gradient_allreduce_op": "sum"}', "not the sum of the ranks"),
        ("a.py", "from colossalai.amp import *\nfrom base import *", "line 2.*may bring in"),
        ("a.py", "paralel = dict(pipeline=2)", "line 1.*'parallel'"),
        ("a.py", "parallel = dict(\n  tensor=dict(\n    sise=2))", "line 3.*'size'"),
        ("a.py", "fp16 = dict(mode=AMP_TYPE.TORCH, hysteresis=2)", "unknown key"),
        ("a.py", "clip_grad_norm = 1\nclip_grad_norm = 2", "line 2.*already given on line 1"),
        ("a.py", "zero = {'level': 2,\n'level': 3}", "line 2.*already given on line 1"),
        ("a.py", "N = int(input())\nparallel = dict(pipeline=N)", "line 2.*never runs"),
        ("a.py", "N = 1\nif big:\n  N = 2\nparallel = dict(pipeline=N)", "line 3.*set by code"),
        ("a.py", "parallel = dict()\nparallel['pipeline'] = 2", "line 2.*set by code"),
        ("a.py", "parallel = dict()\nparallel.update(pipeline=2)", "line 2.*set by code"),
        ("a.py", "from base import parallel", "line 1.*set by code"),
        ("a.py", "parallel = dict(pipeline=N)", "N has no value"),
        ("a.py", "clip_grad_norm = 9**9**9**9", "does not give a number"),
        ("a.py", "parallel = dict(tensor=dict(size=8, mode='2d'))", "a square"),
        ("a.py", "parallel = dict(", "not valid Python"),
    ],
)
def test_bad_files_name_the_place_and_the_cause(read, name, text, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(text, name)
