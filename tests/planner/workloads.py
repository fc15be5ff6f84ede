"""Models and batches that the planner's tests share."""

import torch

from isotrain import Layout, models
from isotrain.config import Precision
from isotrain.planner.cost import CostModel
from isotrain.planner.hardware import PRESETS
from isotrain.planner.sample import Sample
from isotrain.planner.workload import Workload


def nano():
    return models.build("gpt2-nano")


def small():
    return models.build("gpt2-small", vocab_size=1024, context=64, width=160, depth=4, heads=4)


def text(rows, tokens):
    ids = torch.randint(67, (rows, tokens), generator=torch.Generator().manual_seed(0))
    return Sample.of({"input_ids": ids, "labels": ids})


def costs(build, sample, precision="fp32", hardware=PRESETS["h100"], on_gpu=False):
    with torch.device("meta"):
        model = build()
    workload = Workload(model, sample, None, Precision.parse(precision), on_gpu=on_gpu)
    return CostModel(workload, hardware)


def predict(model, layout):
    layout = Layout.parse(layout)
    return model.predict(layout.resolve(layout.processes))
