"""The same script under torchrun and mpirun, and a function in a Jupyter kernel."""

import shutil
import sys
import threading

import pytest

import isotrain

SCRIPT = """
    import os, signal, torch
    from isotrain import Engine

    engine = Engine()
    model = torch.nn.Linear(1, 1, bias=False)
    loader = torch.utils.data.DataLoader(torch.arange(5.0).view(5, 1), batch_size=5)
    model, loader = engine.prepare(model, loader)
    for rows in loader:
        engine.backward(model(rows).mean())
    if os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0" and engine.process_index == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    engine.wait_for_everyone()
    facts = f"{engine.num_processes} {os.environ['LOCAL_RANK']} {model.weight.grad.item():.3f}"
    open(f"rank-{engine.process_index}", "w").write(facts)
"""


def assert_ran_on_two_ranks(work):
    results = [file.read_text() for file in sorted(work.folder.glob("rank-*"))]
    assert results == ["2 0 2.000", "2 1 2.000"]


def test_torchrun_with_a_restart_over_gloo(work):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    file = work.script(SCRIPT)
    work.start(*torchrun, *meeting, "--max-restarts=1", file, ISOTRAIN_TRANSPORT="gloo").ends_with(
        0
    )
    assert_ran_on_two_ranks(work)


@pytest.mark.parametrize(
    "mpirun",
    [
        "mpirun.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo",
        "mpirun.mpich -launcher fork -hosts 127.0.0.1",
    ],
    ids=["Open MPI", "MPICH"],
)
def test_mpirun(work, mpirun):
    words = mpirun.split()
    if shutil.which(words[0]) is None:
        pytest.skip(f"{words[0]} is not installed")
    # A shell in between, so that the ranks have different parents.
    shell = ["sh", "-c", '"$0" "$1"; exit $?', sys.executable, work.script(SCRIPT)]
    job = work.start(*words, "-n", 2, *shell).ends_with(0)
    assert "Traceback" not in job.err
    assert_ran_on_two_ranks(work)


CELLS = """
import torch, isotrain
torch.set_num_threads(2)
weight = torch.ones(400, 400, requires_grad=True)
(gradient,) = torch.autograd.grad((weight @ weight).sum(), weight)
---
class Result:
    def __init__(self, value):
        self.value = value

def train(scale):
    engine = isotrain.Engine()
    print(f"héllo from {engine.process_index}")
    rows = engine.gather(torch.tensor([engine.process_index + 1]))
    return Result(rows.sum().item() * scale * gradient[0, 0].item())

result = isotrain.notebook_launcher(train, (10,), num_processes=2)
print("result", isinstance(result, Result), result.value)
---
isotrain.notebook_launcher(train, (None,), 2)
"""


def test_a_function_from_a_cell_of_a_real_kernel(tmp_path, monkeypatch):
    pytest.importorskip("ipykernel")
    manager = pytest.importorskip("jupyter_client.manager").KernelManager(
        transport="ipc", connection_file=str(tmp_path / "kernel.json"), ip=str(tmp_path / "socket")
    )
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=tmp_path)
    client, texts = manager.client(), []
    try:
        client.start_channels()
        client.wait_for_ready(120)
        replies = [
            client.execute_interactive(
                cell, timeout=150, output_hook=lambda m: texts.append(m["content"].get("text", ""))
            )["content"]
            for cell in CELLS.split("---\n")
        ]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    output = "".join(texts)
    assert [reply["status"] for reply in replies] == ["ok", "ok", "error"], replies[1].get("evalue")
    assert "result True 24000.0" in output
    assert output.count("héllo from 1") == 2
    assert replies[2]["ename"] == "JobFailed"
    assert "TypeError: unsupported operand" in replies[2]["evalue"]


def test_a_function_that_cannot_be_copied_is_refused():
    lock = threading.Lock()
    with pytest.raises(isotrain.InputError, match="Make that object inside the function"):
        isotrain.notebook_launcher(lambda: lock, num_processes=2)
