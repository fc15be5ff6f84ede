import pytest

from tests.cases import gpt2, language, llama, training
from tests.harness import assert_same

MODELS = {
    "mlp": (training(), 1e-10),
    "llama": (language(llama), 1e-5),
    "gpt2": (language(gpt2), 1e-5),
}


@pytest.mark.parametrize("transport", ["shm", "gloo"])
@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.quick), 3, 4])
@pytest.mark.parametrize("name", MODELS)
def test_every_stage_equals_one_process(name, ranks, transport):
    case, tolerance = MODELS[name]
    layouts = [f"dp={ranks},zero={stage}" for stage in range(4)]
    assert_same(case, *layouts, tolerance=tolerance, env={"ISOTRAIN_TRANSPORT": transport})
