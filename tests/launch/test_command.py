"""The command line: what reaches the ranks, and what is refused before they start."""

import json
import shlex
import subprocess
import sys

import pytest

from isotrain import InputError, environment
from isotrain.cli.main import main
from isotrain.launch import launch
from isotrain.runtime import host


@pytest.fixture
def isotrain(tmp_path, monkeypatch, capfd):
    """Runs a command in this process, and gives its exit code and its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    for name in ("OMP_NUM_THREADS", "GLIBC_TUNABLES", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "train.py").write_text("open('ran', 'w')")

    def run(line):
        monkeypatch.setattr(sys, "argv", ["isotrain", *shlex.split(line)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capfd.readouterr()

    return run


@pytest.fixture
def variables(isotrain, tmp_path):
    """The variables that each rank gets from a launch with these flags."""

    def run(flags):
        code, _, err = isotrain(f"launch {flags} --no-python sh -c 'env -0 > env-$RANK'")
        assert code == 0, err
        found = []
        for file in sorted(tmp_path.glob("env-*")):
            found.append(dict(line.split("=", 1) for line in file.read_text().split("\0")[:-1]))
            file.unlink()
        return found

    return run


@pytest.mark.quick
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-n 4 --layout tp=3 train.py", "Launch with -n 3 or 6"),
        ("-n 2 --layout zer0=1 train.py", "Did you mean 'zero'"),
        ("--precision bf61 train.py", "bf16"),
        ("--config absent.yaml train.py", "absent.yaml"),
        ("-n 2 tain.py", "Cannot read the script tain.py"),
        ("-n 0 train.py", "Cannot start 0 processes"),
        ("-n all train.py", "Give a number, auto, gpu or cpu"),
        ("--cpu -n gpu train.py", "torch finds none"),
        ("-n 100000 train.py", "give 1 to 1024"),
        ("-n 2 --num_processes 2 train.py", "not both"),
        ("--hosts 2 train.py", "needs --rendezvous"),
        ("--hosts 3:2 --rendezvous localhost train.py", "Cannot run on 3 to 2 hosts"),
        ("--hosts two train.py", "Cannot read --hosts"),
        ("--hosts 2 --rendezvous localhost:99999 train.py", "Port 99999"),
        ("--hosts 2 --rendezvous localhost --machine_rank 2 train.py", "give 0 to 1"),
        ("--num_machines 2 --main_process_ip localhost --num_processes 3 train.py", "evenly"),
        ("--hosts 1:2 --rendezvous localhost -n 2 --layout dp=4 train.py", "On 1 hosts"),
        ("--rdzv_backend etcd train.py", "not supported"),
        ("--rdzv_conf join_timout=5 train.py", "Did you mean 'join_timeout'"),
        ("--dynamo_backend tvm train.py", "not supported"),
        ("--layout zero=1 --zero_stage 3 train.py", "a flag asks for 3"),
        ("--gpu_ids '0;1' train.py", "Cannot read --gpu-ids"),
        ("--timeout 0 train.py", "positive number"),
        ("--no-python ./train.py", "not executable"),
        ("--tpu train.py", "--tpu"),
    ],
)
def test_bad_input_is_refused_before_any_process_starts(isotrain, tmp_path, line, message):
    code, _, err = isotrain(f"launch {line}")
    assert (code, message in err, "Traceback" in err) == (2, True, False), err
    assert not (tmp_path / "ran").exists()


@pytest.mark.quick
def test_the_ranks_get_torchelastics_variables_and_a_share_of_the_machine(variables):
    first, second = variables("-n 2 --cpu --layout TP=2 --precision BF16")
    assert (first["RANK"], second["RANK"], second["LOCAL_RANK"]) == ("0", "1", "1")
    assert (second["WORLD_SIZE"], second["MASTER_ADDR"]) == ("2", "127.0.0.1")
    assert (first["ISOTRAIN_LAYOUT"], first["ISOTRAIN_PRECISION"]) == ("tp=2", "bf16")
    assert first["OMP_NUM_THREADS"] == str(max(host.cores() // 2, 1))
    assert "glibc.malloc.trim_threshold" in first["GLIBC_TUNABLES"]


def test_the_users_own_variables_stand(variables, monkeypatch):
    own = {"OMP_NUM_THREADS": "7", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=0"}
    for name, value in {**own, "ISOTRAIN_LAYOUT": "dp=3"}.items():
        monkeypatch.setenv(name, value)
    found = variables("--cpu")
    assert len(found) == 3
    assert own.items() <= found[0].items()


@pytest.mark.parametrize("mark", ["_", "-"])
def test_accelerates_flags(variables, mark):
    flags = (
        "--num_processes=2 --num_machines 1 --mixed_precision no --dynamo_backend no --gpu_ids 2,3 "
        "--num_cpu_threads_per_process 3 --gradient_accumulation_steps 4 --rdzv_backend static "
        "--use_deepspeed --offload_optimizer_device cpu --main_process_port 0 --cpu"
    )
    _, found = variables(flags.replace("_", mark))
    assert {
        "ISOTRAIN_PRECISION": "fp32",
        "ISOTRAIN_LAYOUT": "zero=2,offload=cpu",
        "ISOTRAIN_GRADIENT_ACCUMULATION_STEPS": "4",
        "ISOTRAIN_GRADIENT_CLIPPING": "1.0",
        "ISOTRAIN_DEVICE": "cpu",
        "CUDA_VISIBLE_DEVICES": "2,3",
        "OMP_NUM_THREADS": "3",
    }.items() <= found.items()


def test_a_config_gives_defaults_and_flags_beat_it(variables, tmp_path):
    config = tmp_path / "my config.yaml"
    config.write_text("distributed_type: MULTI_CPU\nnum_processes: 3\n")
    found = variables("--config_file 'my config.yaml'")
    assert [own["ISOTRAIN_CONFIG"] for own in found] == [str(config)] * 3
    assert found[0]["ISOTRAIN_DEVICE"] == "cpu"
    assert len(variables("--config 'my config.yaml' -n 2")) == 2


def test_flags_without_effect_are_listed(isotrain):
    code, _, err = isotrain("launch --same_network --debug --no-python true")
    assert (code, err) == (0, "isotrain: without effect here: --same-network, --debug\n")


def test_an_address_without_hosts_is_listed(isotrain):
    code, _, err = isotrain("launch --main_process_ip 127.0.0.2 --no-python true")
    assert (code, "without effect here: the address 127.0.0.2" in err) == (0, True)


def test_torchruns_variables_give_defaults_and_flags_beat_them(variables, isotrain, monkeypatch):
    given = {"NNODES": 1, "NPROC_PER_NODE": "auto", "MAX_RESTARTS": 4, "MASTER_ADDR": "pod-0"}
    for name, value in {**given, "LOG_DIR": "logs"}.items():
        monkeypatch.setenv(f"PET_{name}", str(value))
    assert [own["TORCHELASTIC_MAX_RESTARTS"] for own in variables("--cpu")] == ["4"] * host.cores()
    assert len(variables("-n 3")) == len(variables("--num_processes 3")) == 3
    assert isotrain("launch --no-python true")[2] == "isotrain: without effect here: PET_LOG_DIR\n"
    monkeypatch.setenv("PET_NNODES", "2")
    with pytest.raises(InputError, match=r"PET_NNODES=2 .* would train alone"):
        environment.check_alone()


def test_several_launchers_on_one_host_are_refused(isotrain, monkeypatch):
    for name, value in {"RANK": 1, "SIZE": 4, "LOCAL_RANK": 1, "LOCAL_SIZE": 2}.items():
        monkeypatch.setenv(f"OMPI_COMM_WORLD_{name}", str(value))
    code, _, err = isotrain("launch --no-python true")
    assert (code, "Open MPI has started 2 tasks on this host" in err) == (2, True)
    assert isotrain("launch --standalone --no-python true")[0] == 0


def test_a_layout_that_no_engine_used_is_reported(isotrain):
    code, _, err = isotrain("launch --layout zero=3 --precision bf16 --no-python true")
    assert code == 0
    assert "no Engine, so the layout (zero=3) and the precision (bf16) had no effect" in err


def test_a_call_from_python_takes_the_configs_launch_section(variables, tmp_path):
    (tmp_path / "isotrain.yaml").write_text("launch: {processes: 2, max_restarts: 3, gpu_ids: 1}")
    line = "echo $WORLD_SIZE $TORCHELASTIC_MAX_RESTARTS $CUDA_VISIBLE_DEVICES > seen-$RANK"
    launch(["sh", "-c", line], start="program")
    assert (tmp_path / "seen-1").read_text().split() == ["2", "3", "1"]
    assert "CUDA_VISIBLE_DEVICES" not in variables("--gpu_ids all")[0]


def test_neither_the_help_nor_the_agent_imports_torch(tmp_path):
    for words in (["launch", "--help"], ["launch", "--cpu", "--no-python", "true"]):
        command = [sys.executable, "-X", "importtime", "-m", "isotrain", *words]
        run = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=120)
        assert run.returncode == 0
        assert "isotrain.cli" in run.stderr
        assert " torch\n" not in run.stderr


def test_env_reports_the_installation_and_tests_two_ranks(isotrain, tmp_path, monkeypatch):
    (tmp_path / "isotrain.yaml").write_text("layout: dp=8\n")
    monkeypatch.setenv("ISOTRAIN_TRANSPORT", "shm")
    monkeypatch.setenv("ISOTRAIN_DEVICE", "cpu")
    code, out, err = isotrain("env --json")
    report = json.loads(out)
    assert (code, report["self_test"], report["transport"]) == (0, "passed", "shm"), err
    assert report["config"] == str(tmp_path / "isotrain.yaml")
    assert report["torch"].startswith("2.")
