"""Draws a one-process training from a seed: its model, loss, batch sizes and loop."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WIDTH, CLASSES = 6, 4


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x.T[..., None])[1][0]


class Attention(nn.MultiheadAttention):
    def forward(self, x):
        tokens = x.view(len(x), -1, 2)
        return super().forward(tokens, tokens, tokens)[0].flatten(1)


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Neighbours(nn.Module):
    def forward(self, x):
        return x + x.roll(1, 0)


def on_channels(*layers):
    return nn.Sequential(nn.Unflatten(1, (2, -1)), *layers, nn.Flatten())


LAYERS = [
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: Residual(nn.Linear(WIDTH, WIDTH), nn.GELU()),
    lambda: nn.LayerNorm(WIDTH),
    lambda: on_channels(nn.Conv1d(2, 2, 3, padding=1), nn.BatchNorm1d(2), nn.Softplus()),
    lambda: on_channels(nn.GroupNorm(1, 2)),
    lambda: Recurrent(1, WIDTH),
    lambda: Attention(2, 1, batch_first=True),
    Centred,
]
LOSSES = [
    F.cross_entropy,
    lambda out, y: F.cross_entropy(out, y, reduction="sum") / 10,
    lambda out, y: F.cross_entropy(out, y, torch.arange(1.0, CLASSES + 1), label_smoothing=0.1),
    lambda out, y: F.cross_entropy(out @ out.tanh().T, torch.arange(len(y))),
    lambda out, y: F.cross_entropy(out, y, reduction="none").topk((len(y) + 1) // 2).values.mean(),
    lambda out, y: (F.mse_loss(out, F.one_hot(y, CLASSES).double()) + 1).sqrt(),
]


class WithLoss(nn.Sequential):
    def forward(self, x, y):
        out = super().forward(x)
        return out, self.loss(out, y)


def train(seed):
    """Returns what later cells would see."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    layers = [make() for make in draw.choices(LAYERS, k=draw.randint(1, 3))]
    mixes = draw.random() < 0.15
    body = nn.Sequential(nn.Linear(WIDTH, WIDTH), *layers, *[Neighbours()] * mixes)
    head, loss_of, has_own_loss = nn.Linear(WIDTH, CLASSES), draw.choice(LOSSES), draw.random() < 0.3
    model = (WithLoss if has_own_loss else nn.Sequential)(body, head)
    model.loss = loss_of
    are_two_models, penalty, accumulated = draw.random() < 0.3, draw.choice([0, 1e-3]), draw.randint(1, 3)

    batch_size = draw.choice([2, 3, 5, 6, 8, 13])
    data = TensorDataset(
        torch.randn(rows := batch_size * 3 + draw.randrange(batch_size), WIDTH),
        torch.randint(CLASSES, (rows,)),
    )
    loader, clips = (
        DataLoader(data, batch_size, shuffle=True) if draw.random() < 0.5 else None,
        draw.random() < 0.5,
    )
    optimiser = draw.choice([torch.optim.SGD, lambda *args: torch.optim.AdamW(*args, eps=1e-4)])(
        model.parameters(), 0.02
    )
    scheduler = torch.optim.lr_scheduler.StepLR(optimiser, 2, 0.8)

    def forward(x, y):
        if has_own_loss and not are_two_models:
            return model(x, y)
        out = head(body(x)) if are_two_models else model(x)
        return out, loss_of(out, y)

    losses, correct = [], 0
    for _ in range(2):
        batches = loader or (data[each] for each in torch.randperm(rows).split(batch_size))
        for step, (x, y) in enumerate(batches, 1):
            out, loss = forward(x, y)
            (loss + penalty * sum(each.square().sum() for each in model.parameters())).backward()
            if step % accumulated == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5 if clips else 1e9)
                optimiser.step()
                scheduler.step()
                optimiser.zero_grad(set_to_none=clips)
            losses.append(loss.item())
            correct += (out.argmax(1) == y).sum().item()
    model.eval()
    with torch.no_grad():
        return model, losses, correct, forward(*data.tensors), optimiser.state_dict()["state"], torch.rand(1)
