"""Losses from papers and habits of training scripts, each written as for one device.

Each takes `net`, a batch of inputs `x`, classes `y`, numbers `t` in [0, 1) and `names`, and a list
`seen` for what the script would log. It returns the loss.
"""

import collections
import copy
import io
import math
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Beta, Categorical, Normal, kl_divergence
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

LOOPS = {}
CLASSES = 5


def loop(function):
    LOOPS[function.__name__] = function
    return function


def views(net, x):
    return net(x + 0.1 * torch.randn_like(x)), net(x.roll(1, 1))


def off_diagonal(square):
    n = square.size(0)
    return square.flatten()[:-1].view(n - 1, n + 1)[:, 1:].flatten()


@loop
def simclr(net, x, y, t, names, seen):
    z, n = F.normalize(torch.cat(views(net, x)), dim=1), len(x)
    scores = (z @ z.T / 0.5).masked_fill(torch.eye(2 * n, dtype=torch.bool).to(x.device), -1e9)
    return F.cross_entropy(scores, torch.arange(2 * n, device=x.device).roll(n))


@loop
def barlow_twins(net, x, y, t, names, seen):
    a, b = ((z - z.mean(0)) / z.std(0) for z in views(net, x))
    c = a.T @ b / x.shape[0]
    return torch.diagonal(c).add_(-1).pow_(2).sum() + 0.005 * off_diagonal(c).pow_(2).sum()


@loop
def vicreg(net, x, y, t, names, seen):
    a, b = views(net, x)
    centered = a - a.mean(dim=0)
    spread = F.relu(1 - torch.sqrt(a.var(dim=0) + 1e-4)).mean()
    return F.mse_loss(a, b) + spread + off_diagonal(centered.T @ centered / (len(a) - 1)).norm()


@loop
def supervised_contrastive(net, x, y, t, names, seen):
    z = F.normalize(net(x), dim=-1)
    scores = z @ z.t() / 0.2
    scores = scores - scores.max(dim=1, keepdim=True)[0].detach()
    own = torch.arange(len(x), device=x.device).view(-1, 1)
    others = torch.scatter(torch.ones_like(scores), 1, own, 0)
    positives = torch.eq(y.view(-1, 1), y.view(1, -1)) * others
    log_p = scores - torch.log((scores.exp() * others).sum(1, keepdim=True))
    return -((positives * log_p).sum(1) / positives.sum(1).clamp(min=1)).mean()


@loop
def swav_sinkhorn(net, x, y, t, names, seen):
    a, b = views(net, x)
    with torch.no_grad():
        q = torch.exp(a / 0.5).t()
        q /= q.sum()
        for _ in range(3):
            q /= q.sum(dim=1, keepdim=True) * q.shape[0]
            q /= q.sum(dim=0, keepdim=True) * q.shape[1]
    return -torch.mean(torch.sum(q.t() * len(x) * b.log_softmax(1), dim=1))


@loop
def moco_queue(net, x, y, t, names, seen):
    queue = vars(net).setdefault("queue", torch.zeros(40, CLASSES).to(x))
    start = vars(net).setdefault("pointer", 0)
    query, key = views(net, x)
    own = torch.einsum("nc,nc->n", [query, key.detach()]).unsqueeze(-1)
    scores = torch.cat([own, query @ queue.clone().T], dim=1)
    queue[start : start + key.shape[0]] = key.detach()
    net.pointer += key.shape[0]
    return F.cross_entropy(scores, torch.zeros(scores.shape[0], dtype=torch.long).to(x.device))


@loop
def dino_centering(net, x, y, t, names, seen):
    student, teacher = views(net, x)
    center = getattr(net, "center", 0)
    target = F.softmax((teacher - center) / 0.5, dim=-1).detach()
    net.center = center * 0.9 + teacher.detach().sum(0, keepdim=True) / len(teacher) * 0.1
    return torch.sum(-target * F.log_softmax(student, dim=-1), dim=-1).mean()


@loop
def batch_hard_triplets(net, x, y, t, names, seen):
    z, same = net(x), y.unsqueeze(0) == y.unsqueeze(1)
    distances = (z[:, None] - z[None]).square().sum(-1)
    hardest = torch.stack([distances[i][same[i]].max() for i in range(len(x))])
    nearest = distances.masked_fill(same, 1e3).min(1).values
    return F.margin_ranking_loss(nearest, hardest, torch.ones_like(hardest), margin=0.3)


@loop
def uniformity(net, x, y, t, names, seen):
    return torch.pdist(F.normalize(net(x), dim=1)).pow(2).mul(-2).exp().mean().log()


@loop
def koleo(net, x, y, t, names, seen):
    z = F.normalize(net(x), dim=-1)
    dots = torch.mm(z, z.t())
    dots.view(-1)[:: len(z) + 1].fill_(-1)
    return -torch.log(F.pairwise_distance(z, z[dots.argmax(1)]) + 1e-8).mean()


@loop
def mmd(net, x, y, t, names, seen):
    z = net(x)
    first, second = z[: len(z) // 2], z[len(z) // 2 :]
    width = torch.cdist(first, second).median().detach()
    return -torch.exp(-torch.cdist(first, second) / width).mean()


@loop
def cox_likelihood(net, x, y, t, names, seen):
    order = torch.argsort(t, descending=True)
    risk, happened = net(x)[order, 0], (y > 0)[order]
    return -((risk - torch.logcumsumexp(risk, 0)) * happened).sum() / happened.sum()


@loop
def listnet(net, x, y, t, names, seen):
    return -(t.softmax(0) * net(x)[:, 0].log_softmax(0)).sum()


@loop
def pearson(net, x, y, t, names, seen):
    return 1 - torch.corrcoef(torch.stack([net(x)[:, 0], t]))[0, 1]


@loop
def soft_dice(net, x, y, t, names, seen):
    p, target = net(x).softmax(1), F.one_hot(y, CLASSES)
    return 1 - ((2 * (p * target).sum(0) + 1) / (p.sum(0) + target.sum(0) + 1)).mean()


@loop
def lovasz_hinge(net, x, y, t, names, seen):
    errors, order = torch.sort(1 - net(x)[:, 0] * (2 * (y > 1) - 1), descending=True)
    truth = (y > 1).to(x)[order.data]
    jaccard = 1 - (truth.sum() - truth.cumsum(0)) / (truth.sum() + (1 - truth).cumsum(0))
    jaccard[1:] = jaccard[1:] - jaccard[:-1]
    return torch.dot(F.relu(errors), jaccard)


@loop
def focal_by_range(net, x, y, t, names, seen):
    log_p = net(x).log_softmax(-1)[range(y.size(0)), y]
    return -((1 - log_p.exp()) ** 2 * log_p).sum() / y.numel()


@loop
def smoothing_by_scatter(net, x, y, t, names, seen):
    target = torch.full((x.size(0), CLASSES), 0.02, dtype=x.dtype, device=x.device)
    target.scatter_(1, y.data.unsqueeze(1), 0.92)
    return F.kl_div(net(x).log_softmax(1), target, reduction="batchmean")


@loop
def arcface(net, x, y, t, names, seen):
    cosine = F.normalize(net(x)).clone()
    rows = torch.where(y != 0)[0]
    cosine[rows, y[rows]] = torch.cos(cosine[rows, y[rows]].clamp(-0.99, 0.99).acos() + 0.3)
    return F.cross_entropy(8 * cosine, y)


@loop
def group_dro(net, x, y, t, names, seen):
    each = F.cross_entropy(net(x), y, reduction="none")
    groups = torch.stack([each[y == group].mean() for group in y.unique().tolist()])
    return groups @ groups.detach().softmax(0)


@loop
def prototypes(net, x, y, t, names, seen):
    z = net(x)
    sums = z.new_zeros(CLASSES, z.size(1)).index_add_(0, y, z)
    centers = sums / torch.bincount(y, minlength=CLASSES).clamp(min=1)[:, None]
    return F.cross_entropy(-(z[:, None] - centers).pow(2).sum(2), y)


@loop
def cvar(net, x, y, t, names, seen):
    each = F.cross_entropy(net(x), y, reduction="none")
    return each[each >= torch.quantile(each.detach(), 0.7)].mean()


@loop
def co_teaching(net, x, y, t, names, seen):
    each = F.cross_entropy(net(x), y, reduction="none")
    kept = np.argsort(each.detach().cpu().numpy())[: int(0.7 * len(each))]
    return F.cross_entropy(net(x[kept]), y[kept])


@loop
def fixmatch(net, x, y, t, names, seen):
    size = x.shape[0]
    logits = net(torch.cat((x, x * 0.9, x.flip(1))))
    weak, strong = logits[size:].chunk(2)
    confidence, guess = weak.detach().softmax(-1).max(dim=-1)
    unlabelled = F.cross_entropy(strong, guess, reduction="none") * confidence.ge(0.25)
    return F.cross_entropy(logits[:size], y) + unlabelled.mean()


@loop
def information_maximization(net, x, y, t, names, seen):
    p = net(x).softmax(1)
    return Categorical(p).entropy().mean() - Categorical(p.mean(0)).entropy()


@loop
def nuclear_norm(net, x, y, t, names, seen):
    return -torch.linalg.svdvals(net(x).softmax(1)).sum() / x.shape[0]


@loop
def cutmix(net, x, y, t, names, seen):
    order, width = torch.randperm(x.size()[0]).to(x.device), random.randint(1, 7)
    x[:, :width] = x[order, :width]
    out, share = net(x), width / 8
    return F.cross_entropy(out, y) * (1 - share) + F.cross_entropy(out, y[order]) * share


@loop
def mixup_by_flip(net, x, y, t, names, seen):
    share = Beta(0.8, 0.8).sample((len(x), 1)).to(x)
    target = F.one_hot(y).to(x)
    flipped = x.flip(0).mul_(1 - share)
    out = net(x.mul_(share).add_(flipped))[:, : target.size(1)]
    return F.cross_entropy(out, target * share + target.flip(0) * (1 - share))


@loop
def erasing_row_by_row(net, x, y, t, names, seen):
    for i in range(x.size(0)):
        if random.random() < 0.5:
            x[i][: np.random.randint(1, 5)] = 0
    return F.cross_entropy(net(x), y)


@loop
def diffusion(net, x, y, t, names, seen):
    levels = torch.linspace(0.99, 0.01, 50, dtype=x.dtype, device=x.device)
    steps, noise = torch.randint(0, 50, (x.shape[0],), device=x.device), torch.randn_like(x)
    level = levels.gather(-1, steps).reshape(len(x), *(1,) * (x.dim() - 1))
    return F.mse_loss(net(level.sqrt() * x + (1 - level).sqrt() * noise), noise[:, :CLASSES])


@loop
def variational(net, x, y, t, names, seen):
    out = net(x)
    posterior = Normal(out[:, :2], out[:, 2:4].exp())
    error = F.mse_loss(posterior.rsample(), x[:, :2], reduction="sum")
    return (error + kl_divergence(posterior, Normal(0, 1)).sum()) / x.size(0)


@loop
def masked_inputs(net, x, y, t, names, seen):
    hidden = torch.bernoulli(torch.full(x.shape, 0.3, device=x.device)).bool()
    shown = x.clone()
    shown[hidden] = torch.randn(x.shape, dtype=x.dtype, device=x.device)[hidden]
    return (net(F.dropout(shown, 0.1)) - x[:, :CLASSES])[hidden[:, :CLASSES]].abs().mean()


@loop
def gradient_penalty(net, x, y, t, names, seen):
    share = torch.rand(len(x), 1).to(x)
    between = (share * x + (1 - share) * x.roll(1, 0)).requires_grad_(True)
    score = net(between)
    (slope,) = torch.autograd.grad(score, between, torch.ones_like(score), create_graph=True)
    return net(x).mean() + ((slope.view(len(x), -1).norm(2, dim=1) - 1) ** 2).mean()


@loop
def irm_penalty(net, x, y, t, names, seen):
    out, scale = net(x), torch.ones((), dtype=x.dtype, device=x.device, requires_grad=True)
    halves = (F.cross_entropy(out[k::2] * scale, y[k::2]) for k in range(2))
    a, b = (torch.autograd.grad(half, [scale], create_graph=True)[0] for half in halves)
    return F.cross_entropy(out, y) + a * b


@loop
def adversarial(net, x, y, t, names, seen):
    delta = torch.zeros(x.shape, dtype=x.dtype, device=x.device).uniform_(-0.1, 0.1)
    delta.requires_grad = True
    F.cross_entropy(net(x + delta), y).backward()
    seen.append(delta.grad.norm().item())
    delta.data = (delta + 0.1 * delta.grad.sign()).clamp(-0.1, 0.1)
    net.zero_grad()
    return F.cross_entropy(net(x + delta.detach()), y)


@loop
def saliency(net, x, y, t, names, seen):
    x.requires_grad_()
    out = net(x)
    out.register_hook(lambda gradient: seen.append(gradient.abs().max().item()))
    out.backward(F.one_hot(y, CLASSES).to(out))
    seen.append(x.grad.abs().mean(0).tolist())
    return F.cross_entropy(net(x.detach() * x.grad.abs()), y)


@loop
def gradient_norm_penalty(net, x, y, t, names, seen):
    loss = F.cross_entropy(net(x), y)
    gradients = torch.autograd.grad(loss, list(net.parameters()), create_graph=True)
    return loss + 0.1 * sum(g.pow(2).sum() for g in gradients).sqrt()


@loop
def reinforce(net, x, y, t, names, seen):
    policy = Categorical(logits=net(x))
    action = policy.sample()
    rewards = [float(name.endswith(str(a))) for name, a in zip(names, action.tolist(), strict=True)]
    rewards = torch.tensor(rewards, device=x.device)
    return -(policy.log_prob(action) * (rewards - rewards.mean())).mean()


@loop
def ppo_minibatch(net, x, y, t, names, seen):
    returns = torch.zeros_like(t)
    for i in reversed(range(len(t))):
        returns[i] = t[i] + 0.9 * (returns[i + 1] if i + 1 < len(t) else 0)
    chosen = np.random.permutation(len(x))[:7]
    ratio = (net(x[chosen]).log_softmax(1).gather(1, y[chosen, None])[:, 0] + 1.6).exp()
    advantage = (returns[chosen] - returns[chosen].mean()) / (returns[chosen].std() + 1e-8)
    return torch.max(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2)).mean()


@loop
def preference_pairs(net, x, y, t, names, seen):
    frozen = vars(net).setdefault("frozen", copy.deepcopy(nn.Linear(8, CLASSES).to(x)))
    both = torch.cat([x, -x])
    with torch.no_grad():
        reference = frozen(both).log_softmax(1)[:, 0]
    chosen, rejected = (net(both).log_softmax(1)[:, 0] - reference).split(len(x))
    seen.append((chosen > rejected).float().mean().item())
    return -F.logsigmoid(0.5 * (chosen - rejected)).mean()


@loop
def replay_buffer(net, x, y, t, names, seen):
    memory = vars(net).setdefault("memory", collections.deque(maxlen=20))
    memory.extend(zip(x, y, strict=True))
    old_x, old_y = map(torch.stack, zip(*random.sample(memory, 5), strict=True))
    return F.cross_entropy(net(torch.cat([x, old_x])), torch.cat([y, old_y]))


@loop
def accuracy_meter(net, x, y, t, names, seen):
    out = net(x)
    correct = out.topk(2, 1, True, True)[1].t().eq(y.view(1, -1).expand(2, -1))
    seen += [correct[:k].reshape(-1).float().sum(0).mul_(100 / y.size(0)).item() for k in (1, 2)]
    seen.append(int((out.argmax(1) == y).sum()))
    return F.cross_entropy(out, y)


@loop
def confusion_matrix(net, x, y, t, names, seen):
    out, table = net(x), torch.zeros(CLASSES, CLASSES, device=x.device)
    for truth, guess in zip(y.view(-1), out.argmax(1).view(-1), strict=True):
        table[truth.long(), guess.long()] += 1
    seen.append(table.tolist())
    return F.cross_entropy(out, y)


@loop
def printed(net, x, y, t, names, seen):
    loss = F.cross_entropy(out := net(x), y)
    seen += [f"{loss:.5f} {out.shape} {y.cpu()}", str(out.detach().cpu()[-2:]), " ".join(names)]
    seen.append(names[int(out[:, 0].argmax())])
    return loss


@loop
def saved_predictions(net, x, y, t, names, seen):
    out = net(x)
    torch.save({"out": out.detach(), "y": y}, file := io.BytesIO())
    file.seek(0)
    seen.append({key: value.tolist() for key, value in torch.load(file).items()})
    return F.cross_entropy(out, copy.deepcopy(y))


@loop
def guarded_terms(net, x, y, t, names, seen):
    loss = F.cross_entropy(out := net(x), y)
    if not math.isfinite(loss) or torch.isnan(out).any():
        raise ValueError
    if (rare := t > 0.9).sum() > 0:
        loss += out[rare].pow(2).sum() / len(out[rare])
    return loss / math.sqrt(len(x)) if out.abs().max() > 0.7 else loss


@loop
def sum_over_rows_in_python(net, x, y, t, names, seen):
    losses = [F.cross_entropy(out, target) for out, target in zip(net(x), y, strict=True)]
    return sum(losses) / len(losses)


@loop
def gradient_reversal(net, x, y, t, names, seen):
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            return z.view_as(z)

        @staticmethod
        def backward(ctx, gradient):
            return -gradient / gradient.norm()

    return F.cross_entropy(Reversed.apply(net(x)), y)


@loop
def packed_sequences(net, x, y, t, names, seen):
    rnn = vars(net).setdefault("rnn", nn.GRU(1, 2, batch_first=True).to(x).requires_grad_(False))
    packed = pack_padded_sequence(net(x)[..., None], (y + 1).cpu(), True, enforce_sorted=False)
    out, lengths = pad_packed_sequence(rnn(packed)[0], batch_first=True)
    return out[torch.arange(len(x)), lengths - 1].square().mean()


@loop
def penalized_weights(net, x, y, t, names, seen):
    decay = sum(p.abs().sum() for p in net.parameters())
    return F.cross_entropy(net(x), y, reduction="sum") / len(x) + 0.01 * decay
