"""A real training script that is pre-empted, launched again, and then killed."""

from safetensors.torch import load_file

from tests.harness import assert_close
from tests.launch.training import SETUP, unbroken_weights

TRAIN = f"""{SETUP}
import os, signal, time
from safetensors.torch import save_file
from isotrain import Engine

engine = Engine()
model, optimizer, loader = engine.prepare(model, optimizer, loader)
engine.load_state("run", missing_ok=True)
engine.print("from step", first := engine.step)
for epoch in range(loader.epoch, 3):
    for inputs, targets in loader:
        if (first, engine.step) == (0, 2):
            print("ready")
            while not os.path.exists("signalled"):
                time.sleep(0.01)
        engine.backward(torch.nn.functional.mse_loss(model(inputs), targets))
        optimizer.step()
        optimizer.zero_grad()
        if first == 0:
            time.sleep(0.5 * (engine.step > 2))
        elif engine.step == 10:
            engine.save_state("run")
        elif engine.step == 11 and first < 10 and engine.process_index == 1:
            os.kill(os.getpid(), signal.SIGKILL)
weights = engine.get_state_dict(model)
if engine.is_main_process:
    save_file(weights, "weights.safetensors")
"""


def test_a_job_that_is_preempted_and_killed_ends_with_the_unbroken_runs_weights(work):
    file = work.script(TRAIN)
    job = work.launch("-n", 2, "--layout", "zero=3", file).until("ready", 2)
    job.process.terminate()
    (work.folder / "signalled").touch()
    assert "Traceback" not in job.ends_with(143).err
    (saved,) = (work.folder / "run").glob("step-*")

    job = work.launch("-n", 3, "--max-restarts", 1, file).ends_with(0)
    assert job.out == f"from step {int(saved.name[5:])}\nfrom step 10\n"
    assert_close(load_file(work.folder / "weights.safetensors"), unbroken_weights())
