"""Jobs on two hosts, which are network namespaces joined by a virtual cable."""

import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from tests.harness import assert_close
from tests.launch.training import SETUP, unbroken_weights

ADDRESSES = ("10.77.0.1", "10.77.0.2")
LAUNCH = (sys.executable, "-m", "isotrain", "launch")


@pytest.fixture
def hosts():
    """For each host, the words that run a command on it."""
    names = [f"isotrain-{secrets.token_hex(4)}-{number}" for number in range(2)]
    lines = [f"netns add {name}" for name in names]
    lines.append(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
    for name, address in zip(names, ADDRESSES, strict=True):
        lines.append(f"-n {name} address add {address}/24 dev cable")
        lines += [f"-n {name} link set {device} up" for device in ("cable", "lo")]
    if shutil.which("ip") is None:
        pytest.skip("iproute2 is not installed")
    try:
        for line in lines:
            if (run := subprocess.run(["ip", *line.split()], capture_output=True)).returncode:
                pytest.skip(f"cannot make network namespaces: {run.stderr.decode().strip()}")
        yield [("ip", "netns", "exec", name) for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


TRAIN = f"""{SETUP}
import os, time
from safetensors.torch import save_file
from isotrain import Engine
from isotrain.runtime.job import join

if os.environ["WORLD_SIZE"] == "2" and not os.path.exists("run"):
    time.sleep(600)  # The other host is late, and its arrival will restart this one.
engine = Engine()
model, optimizer, loader = engine.prepare(model, optimizer, loader)
engine.load_state("run", missing_ok=True)
engine.print("from step", engine.step, "on", engine.num_processes, "over", join().transport)
for epoch in range(loader.epoch, 3):
    for inputs, targets in loader:
        engine.backward(torch.nn.functional.mse_loss(model(inputs), targets))
        optimizer.step()
        optimizer.zero_grad()
        if engine.step == 5:
            engine.save_state("run")
        if engine.step == 6 and engine.num_processes == 4:
            print("ready")
            time.sleep(600 * (engine.process_index == 3))
weights = engine.get_state_dict(model)
if engine.is_main_process:
    save_file(weights, "weights.safetensors")
"""


def test_a_job_whose_second_host_is_killed_finishes_with_the_unbroken_runs_weights(work, hosts):
    flags = ["--hosts", "1:2", "--rendezvous", ADDRESSES[0], "-n", 2, "--layout", "zero=2"]
    settings = {"ISOTRAIN_FROZEN_AFTER": 4, "ISOTRAIN_TRANSPORT": None}
    command = [*LAUNCH, *flags, "--rdzv-conf", "last_call_timeout=2", work.script(TRAIN)]
    first, second = (work.start(*on, *command, **settings) for on in hosts)
    second.until("ready", 2).process.kill()
    first.ends_with(0)
    starts = re.findall("from step .*", first.out)
    assert starts[-2:] == ["from step 0 on 4 over gloo", "from step 5 on 2 over shm"]
    assert f"Lost the host of rank 2 to 3 ({socket.gethostname()}, {ADDRESSES[1]})" in first.err
    assert "Traceback" not in first.err
    assert_close(load_file(work.folder / "weights.safetensors"), unbroken_weights())


def test_all_hosts_restart_together_and_show_the_first_failure(work, hosts):
    source = """
        import os
        from isotrain import Layout
        from isotrain.runtime.job import join
        from isotrain.runtime.mesh import Mesh
        from isotrain.runtime.transport import transport_of

        mesh = Mesh(job := join(), Layout(dp=2, tp=2))
        groups = [mesh.data, mesh.along("tp", "tp0")]
        print(job.rank, *(transport_of(group.process_group) for group in groups))
        mesh.world.barrier()
        if job.rank == 3:
            raise ValueError(f"attempt {os.environ['TORCHELASTIC_RESTART_COUNT']}")
        mesh.world.barrier()
    """
    flags = ["--num_machines", 2, "--num_processes", 4, "--main_process_ip", ADDRESSES[1]]
    command = [*flags, "--max_restarts", 1, work.script(source)]
    second, first = (
        work.start(*on, *LAUNCH, "--machine_rank", 1 - n, *command, ISOTRAIN_TRANSPORT=None)
        for n, on in enumerate(hosts)
    )
    for job, ranks in ((first, "0011"), (second, "2233")):
        assert sorted(job.ends_with(1).out.splitlines()) == [f"{n} gloo shm" for n in ranks]
        failures = re.findall(r"(?m)rank \d failed|^\S+Error: .*", job.err)
        assert failures == [
            *("rank 3 failed", "ValueError: attempt 0"),
            *("rank 3 failed", "ValueError: attempt 1"),
        ]


@pytest.fixture
def endpoint():
    """Launchers that meet on loopback need no namespaces."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def test_an_elastic_job_takes_in_a_host_and_lets_it_go(work, endpoint):
    shell = """
        trap 'echo saved; exit 143' TERM
        echo "size $WORLD_SIZE"
        test "$TORCHELASTIC_RESTART_COUNT" = 2 || { sleep 600 & wait; }
    """
    flags = ["--hosts", "1:2", "--rendezvous", endpoint, "--rdzv-conf"]
    options = "last_call_timeout=2,keep_alive_interval=1"
    command = [*flags, options, "--cpu", "--no-python", "sh", "-c", shell]
    first = work.launch(*command).until("size 1")
    second = work.launch(*command).until("size 2")
    first.until("size 2")
    second.process.terminate()
    assert second.ends_with(143).out == "size 2\nsaved\n"
    assert first.ends_with(0).out == "size 1\nsaved\nsize 2\nsaved\nsize 1\n"


def test_a_frozen_first_host_is_named(work, endpoint):
    flags = ["--hosts", 2, "--rendezvous", endpoint, "--cpu"]
    command = ["--no-python", "sh", "-c", "echo ready; sleep 600"]
    first, second = (
        work.launch(*flags, "--host-rank", n, *command, ISOTRAIN_FROZEN_AFTER=3) for n in range(2)
    )
    second.until("ready")
    first.process.send_signal(signal.SIGSTOP)
    assert re.match(
        "error: Lost the host of rank 0 .* holds the rendezvous", second.ends_with(1).err
    )


def test_hosts_with_different_layouts_are_refused(work, endpoint):
    flags = ["--hosts", 2, "--rendezvous", endpoint, "-n", 1]
    jobs = [work.launch(*flags, "--layout", f"zero={n}", "--no-python", "true") for n in (1, 2)]
    for job in jobs:
        assert "differ in their layout: 'zero=1' and 'zero=2'" in job.ends_with(2).err
