"""The promise as a property: any program equals one process, or says that it may not.

`PROGRAMS=10000 pytest -s tests/rows/test_programs.py` runs more of them, and prints the tally.
"""

import collections
import os
import re
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

from isotrain import Engine, IsotrainWarning
from tests.harness import run_ranks
from tests.rows import programs

pytestmark = pytest.mark.cpu
COUNT = int(os.environ.get("PROGRAMS", 400))
# Rare kinds, of which 10,000 programs have one or two.
RARE = [
    "t = (z - z).norm()",
    "t = h.count_nonzero(1, 0).double().sin().sum()",
    "t = z.movedim(torch.tensor(0), 1)[0].mean()",
    "t = torch.Tensor.index(m[m > 0], -1, True).double().sum()",
    "t = z.flatten(0, 1)[torch.where(m)].sin().sum()",
    "t = x[m][y.nonzero()[:, 0]].mean()",
    "t = added_through_a_view(x.sum() * m, 0, x.sum()).sum()",
]
# Losses whose operands are broadcast, or have the rows in another dimension than the first.
BROADCAST = [
    "t = F.mse_loss(z[:, 0], z[:, 2:])",
    "t = F.l1_loss(z[:, :1], w[:1].repeat(1, 3))",
    "t = F.mse_loss(v[None], z, weight=v[None].detach().exp())",
    "t = F.kl_div(v, z.exp(), reduction='batchmean')",
    "t = F.kl_div(v[None], z.exp(), reduction='batchmean')",
    "t = F.kl_div(z.T, x[:, 0].T.exp(), reduction='batchmean')",
    "t = F.triplet_margin_loss(w[:1], w[1:2], z)",
    "t = F.margin_ranking_loss(v[None], w[:1], z[:, :1].sign())",
    "t = F.multilabel_soft_margin_loss(z[:, :1], z[:, 0])",
    "t = F.multilabel_soft_margin_loss(z, x[:, 0], x[:, 1])",
    "t = F.gaussian_nll_loss(x[:, 0], z[:, None], z[:, 0].exp())",
    "t = F.huber_loss(v, z[y > 0])",
]


def written(lines, rows, first_seed):
    sources = (f"{line}\nloss = t * z.square().mean()" for line in lines)
    return [programs.with_reference(n, rows, each) for n, each in enumerate(sources, first_seed)]


def outcome(engine, model, batch, program):
    try:
        loss = programs.run(program, model, batch)
    except Exception as error:
        if engine._view == "global":
            return repr(error)
        # As when a rank has too few rows for an index.
        loss = None
    dist.all_reduce(failures := torch.tensor(int(loss is None)))
    if failures:
        return "raised"
    model.zero_grad()
    found = [engine.backward(loss), model.w.grad, model.v.grad]
    pairs = zip(found, program.expected, strict=True)
    # Some operators give float32.
    return "equal" if all(torch.allclose(*pair, 1e-5, 1e-6) for pair in pairs) else "different"


def outcomes(listed, view="local"):
    engine = Engine("zero=0", view=view)
    model, batches, found = engine.prepare(programs.Model()), {}, []
    for rows in sorted({program.rows for program in listed}):
        batches[rows] = engine.prepare(DataLoader(TensorDataset(*programs.batch(rows)), rows))
    for program in listed:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            (result,) = [outcome(engine, model, batch, program) for batch in batches[program.rows]]
        found.append((result, any(each.category is IsotrainWarning for each in caught)))
    return found


@pytest.mark.timeout(600 + COUNT)
def test_a_random_program_equals_one_process_or_warns():
    listed = [programs.generate(seed) for seed in range(COUNT)]
    listed += written(RARE, 4, COUNT) + written(BROADCAST, 5, 2 * COUNT)
    tally, silent = collections.Counter(), []
    results = run_ranks(outcomes, 2, listed, timeout=180 + COUNT)
    for program, *ranks in zip(listed, *results, strict=True):
        result, warned = min(result for result, _ in ranks), any(warned for _, warned in ranks)
        tally[result, "warned" if warned else "quiet"] += 1
        if result == "different" and not warned and re.search(r"len\(|\.shape", program.source):
            # A size is a Python number, which the local view follows only in its usual uses.
            tally["through a size"] += 1
        elif result == "different" and not warned:
            silent.append(f"# seed {program.seed}, {program.rows} rows\n{program.source}")
    print(dict(tally))
    assert not silent, "\n\n".join(silent)
    assert tally["through a size"] < COUNT / 100
    # Warning about everything would keep the promise too.
    assert tally["equal", "quiet"] > 3 * tally["equal", "warned"]
    assert tally["different", "warned"] > COUNT / 10


@pytest.mark.timeout(600 + COUNT)
@pytest.mark.parametrize("ranks", [2, 3])
def test_in_the_global_view_a_random_program_equals_one_process(ranks):
    listed = [programs.generate(ranks * COUNT + seed, in_python=True) for seed in range(COUNT)]
    listed += written(BROADCAST, 5, 0)
    results = run_ranks(outcomes, ranks, listed, "global", timeout=180 + COUNT)
    wrong = [
        f"# seed {program.seed}, {program.rows} rows: {found}\n{program.source}"
        for program, *found in zip(listed, *results, strict=True)
        if set(found) != {("equal", False)}
    ]
    assert not wrong, "\n\n".join(wrong)
