"""Jobs that a scheduler starts: under a real SLURM, and with the variables of Kubernetes pods."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from tests.launch.test_other_launchers import SCRIPT

EXAMPLES = Path(__file__).parents[2] / "examples/clusters"
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
TRAIN = SCRIPT.replace('RESTART_COUNT") == "0"', 'RESTART_COUNT") == "never"')

SLURM = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
LaunchParameters=use_interactive_step
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
NodeName=127.0.0.1 Port=7001 CPUs=2
NodeName=127.0.0.2 Port=7002 CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def slurm(work):
    """Runs a shell line against a controller and two nodes, in a network with only loopback."""
    if not all(map(shutil.which, ["ip", "munged", "slurmctld", "slurmd", "srun"])):
        pytest.skip("SLURM is not installed")
    network, folder = f"isotrain-{secrets.token_hex(4)}", work.folder
    if subprocess.run(["ip", "netns", "add", network], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace")
    settings = {"SLURM_CONF": folder / "slurm.conf", "PATH": PATH}

    def start(line):
        return work.start("ip", "netns", "exec", network, "sh", "-c", f"exec {line}", **settings)

    def until(is_ready):
        deadline = time.monotonic() + 60
        while not is_ready():
            assert time.monotonic() < deadline
            assert [c.err for c in work.commands if c.process.poll()] == []
            time.sleep(0.1)

    try:
        start("ip link set lo up").ends_with(0)
        # With no other address than 127.0.0.1, SLURM's look-ups of IPv4 addresses all fail.
        start("ip address add 127.0.0.2/8 dev lo").ends_with(0)
        host = socket.gethostname().partition(".")[0]
        settings["SLURM_CONF"].write_text(SLURM.format(host=host, folder=folder))
        # No plugin uses cgroups, but slurmd would look for them to learn their version.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1")
        (folder / "key").write_bytes(secrets.token_bytes(128))
        start("munged -F -f --key-file key -S munge --pid-file munge.pid --seed-file seed")
        until((folder / "munge").exists)
        for daemon in ("slurmctld -D", "slurmd -D -N 127.0.0.1", "slurmd -D -N 127.0.0.2"):
            start(daemon)
        until(lambda: start("sinfo -h -o %t,%D").ends_with(0).out == "idle,2\n")
        yield lambda line: start(line).ends_with(0)
    finally:
        subprocess.run(["ip", "netns", "delete", network], check=True)


def test_under_a_real_slurm(work, slurm):
    slurm(f"sbatch --wait -o log {EXAMPLES / 'slurm.sbatch'} {work.script(TRAIN)}")
    # Each rank is the first of its node, and has the gradient of the whole batch.
    results = [file.read_text() for file in work.folder.glob("rank-*")]
    assert results == ["2 0 2.000"] * 2, (work.folder / "log").read_text()
    assert "no Engine" not in (work.folder / "log").read_text()

    source = """
        import sys
        from isotrain import environment
        member = environment.membership()
        if member.launcher is None:
            environment.check_alone()
        print(f"{sys.argv[1]}: {member.rank} of {member.size}.")
    """
    ask = f"{sys.executable} {work.script(source, 'ask.py')}"
    # salloc's shell is a step with a terminal, whose variables later steps inherit.
    typed = f"{ask} typed; srun {ask} task; srun --pty bash -ic '{ask} pty; true'"
    words = [*"salloc -n2 srun --interactive --preserve-env --pty bash -ic".split(), typed]  # noqa: SIM905
    work.script(f"import pty; pty.spawn({words})", "terminal.py")
    out = slurm("python terminal.py").out
    for line in ("typed: 0 of 1", "task: 0 of 2", "task: 1 of 2", "pty: 0 of 1"):
        assert line in out
    assert out.count("SLURM_NTASKS=2, but srun did not start this process") == 2


def test_the_pods_of_the_kubernetes_example_make_one_job(work):
    service, job = yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    variables = {entry["name"]: entry.get("value") for entry in container["env"]}
    assert pod["subdomain"] == service["metadata"]["name"]
    assert variables["PET_MASTER_ADDR"] == f"{job['metadata']['name']}-0.{pod['subdomain']}"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        variables |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": probe.getsockname()[1]}
    command = [*container["command"][:-1], "--no-python", "printenv", "RANK", "WORLD_SIZE"]
    pods = [
        work.start(*command, **{**variables, "PET_NODE_RANK": index}, PATH=PATH)
        for index in range(job["spec"]["completions"])
    ]
    assert [each.ends_with(0).out.split() for each in pods] == [["0", "2"], ["1", "2"]]
