"""Small trainings, written for one process, that each use one thing that makes a split hard."""

import contextlib
import copy
import gc
import itertools
import random
import weakref

import numpy
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from jupyter_dtrain.runtime.distribute.split import gradients, lazy


def mlp(*sizes):
    layers = [part for pair in itertools.pairwise(sizes) for part in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


class Net(nn.Module):
    """Has two layers, and the `forward` that it is given."""

    def __init__(self, forward, **attributes):
        super().__init__()
        self.first, self.last, self.how = nn.Linear(4, 6), nn.Linear(6, 3), forward
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.how(self, *args, **kwargs)


def train(model, loss_of=None, rows=(8, 8, 7), optimiser=None):
    """Takes a step on a batch of each size. Returns the model, the losses and the next random number."""
    optimiser = optimiser or torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
    losses = []
    for count in rows:
        x, y = torch.randn(count, 4), torch.randint(3, (count,))
        loss = F.cross_entropy(model(x), y) if loss_of is None else loss_of(x, y)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return model, losses, torch.rand(1)


@contextlib.contextmanager
def everything_is_large():
    old, lazy.SMALLEST_BYTES = lazy.SMALLEST_BYTES, 1
    yield
    lazy.SMALLEST_BYTES = old


@contextlib.contextmanager
def small_buckets():
    old, gradients._BUCKET_BYTES = gradients._BUCKET_BYTES, 100
    yield
    gradients._BUCKET_BYTES = old


def with_peak(batch, peak):
    """Returns a batch with `peak` added to its second row, which a first check does not pick."""
    return torch.cat([batch[:1], batch[1:2] + peak, batch[2:]])


# Trainings in which every call can be split.


def fewer_rows_than_ranks():
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))
    return train(model, rows=(2, 2, 3))


def batch_norm_on_images():
    norm = nn.BatchNorm2d(3, momentum=None, affine=False)
    model = nn.Sequential(nn.Conv2d(1, 3, 2, padding=1), norm, nn.ReLU(True), nn.Flatten(), nn.Linear(27, 3))
    result = train(model, lambda x, y: F.cross_entropy(model(x.view(-1, 1, 2, 2)), y))
    with torch.inference_mode():
        return result, model.eval()(torch.randn(9, 1, 2, 2))


def batch_norm_on_large_images():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(162, 3))
    return train(
        model, lambda x, y: F.cross_entropy(model(torch.randn(len(x), 1, 11, 11) * y.view(-1, 1, 1, 1)), y)
    )


def statistics_by_hand():
    def forward(self, x):
        hidden = self.first(x)
        self.average = 0.9 * self.average + 0.1 * hidden.mean(0).detach()
        return self.last((hidden - hidden.mean(0)) / hidden.std(0, keepdim=True) * hidden.mean(-1, True))

    model = Net(forward, average=torch.zeros(6))
    return train(model), model.average


def own_loss_with_ignored_labels():
    def forward(self, x, y):
        logits = self.last(self.first(x))
        return logits, F.cross_entropy(logits, y, torch.tensor([1.0, 2, 3]), ignore_index=0).sqrt()

    model = Net(forward)
    return train(model, lambda x, y: model(x, y)[1], rows=(9, 12, 7))


def own_masked_mean_and_a_penalty():
    def forward(self, x, y):
        errors, mask = self.last(self.first(x)) ** 2, (y[:, None] > 0).expand(-1, 3)
        return (errors * mask).sum() / mask.sum() + (self.first.weight**2).sum() + errors[mask].mean()

    model = Net(forward)
    return train(model, model, rows=(9, 12, 7))


def own_sum_set_against_the_number_of_rows():
    def forward(self, x, y):
        errors, is_kept = self.last(self.first(x)) ** 2, y > 0
        if is_kept.sum() != is_kept.numel():
            errors = errors * is_kept[:, None]
        penalty = errors.abs().sum()
        penalty /= errors.numel()
        return errors.sum() / x.size(0) + penalty / 2

    model, labels = Net(forward), iter([torch.ones(9), torch.arange(9) % 2, (torch.arange(9) < 3).long()])
    return train(model, lambda x, _: model(x, next(labels).long()), rows=[9] * 3)


def loss_kept_in_an_attribute():
    def forward(self, x):
        hidden = self.first(x)
        self.kl, self.hidden, self.calls = (hidden**2).sum(), hidden, self.calls + 1
        return self.last(hidden)

    model = Net(forward, calls=0)
    result = train(model, lambda x, y: F.cross_entropy(model(x), y) + model.kl / 99 + model.hidden.std())
    return result, model.calls, model.hidden


def features_from_a_hook():
    model, features = mlp(4, 6, 3), {}
    model[1].register_forward_hook(lambda _, inputs, output: features.update(hidden=output))
    return train(model, lambda x, y: F.cross_entropy(model(x), y) + features["hidden"].var(0).sum())


def recurrent_with_time_first():
    def forward(self, tokens, state):
        output, state = self.lstm(self.embed(tokens), state)
        return self.last(output).view(-1, 3), state

    model = Net(forward, embed=nn.Embedding(3, 4), lstm=nn.LSTM(4, 6, 2))
    states = [(torch.zeros(2, 6, 6), torch.zeros(2, 6, 6))]
    lengths = iter([6, 6, 4])

    def loss_of(*_):
        tokens = torch.randint(3, (next(lengths) + 1, 6))
        output, state = model(tokens[:-1], tuple(each.detach() for each in states[-1]))
        states.append(state)
        return F.cross_entropy(output, tokens[1:].reshape(-1))

    return train(model, loss_of), states


def hidden_state_in_an_attribute():
    def forward(self, x):
        output, self.hidden = self.gru(x[:, None], self.hidden.detach())
        return self.last(output[:, 0])

    model = Net(forward, gru=nn.GRU(4, 6, batch_first=True), hidden=torch.zeros(1, 8, 6))
    return train(model, rows=(8, 8, 8)), model.hidden


def packed_sequences():
    def forward(self, x, lengths, batch_size):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return self.last(self.gru(packed, torch.zeros(1, batch_size, 6))[1][0])

    model = Net(forward, gru=nn.GRU(1, 6))
    return train(model, lambda x, y: F.cross_entropy(model(x[..., None], (y + 1).tolist(), len(y)), y))


def unpacked_to_the_longest_row():
    def forward(self, packed):
        return self.last(nn.utils.rnn.pad_packed_sequence(self.gru(packed)[0])[0])

    def loss_of(x, _):
        rows = [row[: 4 if index == 1 else 1 + index % 2, None] for index, row in enumerate(x)]
        return model(nn.utils.rnn.pack_sequence(rows, enforce_sorted=False)).square().mean()

    model = Net(forward, gru=nn.GRU(1, 6))
    return train(model, loss_of)


def bags_with_offsets():
    model = Net(lambda self, text, offsets: self.last(self.bag(text, offsets)), bag=nn.EmbeddingBag(9, 6))
    return train(model, lambda x, y: F.cross_entropy(model(torch.randint(9, [y.sum()]), y.cumsum(0) - y), y))


def batch_size_in_an_attribute():
    def forward(self, x):
        state = torch.zeros(1, self.batch_size, self.width)
        return self.last(self.gru(x.view(-1, self.batch_size, 4), state)[1][0])

    model = Net(forward, gru=nn.GRU(4, 6), batch_size=6, width=6)
    return train(model, rows=(6, 6)), model.batch_size


def any_and_all_of_the_batch():
    model = Net(lambda self, x, y: self.last(self.first(x * (y > 0).all() + (y > 0).any())))
    return train(model, lambda x, y: F.cross_entropy(model(x, torch.arange(len(x)) % 2), y))


def samples_between_the_steps():
    model = mlp(4, 6, 3)
    samples = [model(torch.ones(shape)) for shape in ((4,), (1, 4)) * 3]
    return samples, train(model), torch.jit.trace(model, torch.ones(2, 4))(torch.randn(6, 4))


def masks_of_both_kinds_as_large_as_the_batch():
    model = nn.TransformerEncoderLayer(4, 2, 8, dropout=0)
    future = torch.ones(6, 6).triu(1) > 0

    def loss_of(_, y):
        return model(torch.randn(6, 6, 4), future, torch.arange(6) > 2 + y[:, None])[..., 0].square().mean()

    return train(model, loss_of, rows=(6, 6))


def square_mask_as_large_as_the_batch():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    model, mask = nn.TransformerEncoder(layer, 1), nn.Transformer.generate_square_subsequent_mask(8)
    result = train(model, lambda x, y: model(torch.randn(len(x), 8, 4), mask)[..., 0].square().mean())
    padding = torch.arange(5) > torch.arange(8)[:, None] % 5
    with torch.no_grad():
        return result, model.eval()(torch.randn(8, 5, 4), src_key_padding_mask=padding)


def gradient_penalty():
    generator = mlp(4, 5, 4)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))

    def loss_of(x, _):
        fake = generator(x)
        [slope] = torch.autograd.grad(model(fake).sum(), fake, create_graph=True)
        return ((slope.norm(dim=1) - 1) ** 2).mean()

    return train(nn.ModuleList([generator, model]), loss_of)


def derivatives_by_inputs_and_parameters():
    model, prompt = Net(lambda self, x, more: self.last(self.first(x + more).tanh())), torch.ones(4)
    prompt.requires_grad_()
    slopes = []

    def loss_of(x, y):
        loss = F.cross_entropy(model(x.requires_grad_(), prompt * 2), y)
        slopes.append(torch.autograd.grad(loss, [x, prompt, *model.parameters()], create_graph=True))
        return loss + sum((each**2).sum() for each in slopes[-1])

    return train(model, loss_of), slopes, prompt.grad


def experts_that_some_ranks_skip():
    def forward(self, x, y):
        output = self.last(self.first(x))
        groups = y.argsort().split(y.double().histc(4, 0, 3).long().tolist())
        for rows, expert in zip(groups, self.experts, strict=True):
            if len(rows):
                output = output.index_add(0, rows, expert(x[rows]))
        return output

    model = Net(forward, experts=nn.ModuleList(nn.Linear(4, 3) for _ in range(4)))
    return train(model, lambda x, y: F.cross_entropy(model(x, y.sort()[0]), y))


def checkpointed_activations():
    def forward(self, x):
        hidden = checkpoint(self.block, self.first(x), use_reentrant=False)
        return self.last(checkpoint(self.block, hidden, use_reentrant=True))

    return train(Net(forward, block=nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh())))


def several_buckets():
    with small_buckets():
        model = mlp(4, 6, 6, 6, 3)
        model.unused = nn.Parameter(torch.ones(1))
        return train(model, lambda x, y: F.cross_entropy(model(x) + model(-x), y), rows=[8] * 4)


def two_models_with_buckets_that_some_ranks_start_early():
    def forward(self, x, y):
        hidden = self.first(x)
        rows = (y == 0).nonzero()[:, 0]
        return self.last(hidden.index_add(0, rows, self.expert(x[rows])) if len(rows) else hidden)

    model, other = Net(forward, expert=nn.Linear(4, 6)), mlp(4, 4)
    with small_buckets():
        model(torch.randn(8, 4), torch.arange(8) % 3)
        both = nn.ModuleList([model, other])
        return train(both, lambda x, y: F.cross_entropy(model(other(x), y.sort()[0]), y), rows=[8] * 4)


def derivatives_by_experts_that_some_ranks_skip():
    def forward(self, x, y):
        rows = (y == 0).nonzero()[:, 0]
        hidden = self.first(x).tanh()
        return self.last(hidden.index_add(0, rows, self.expert(x[rows]).tanh()) if len(rows) else hidden)

    model, slopes = Net(forward, expert=nn.Linear(4, 6)), []

    def loss_of(x, y):
        loss = F.cross_entropy(model(x, torch.arange(len(x)) // 2), y)
        slopes.append(torch.autograd.grad(loss, dict(model.named_parameters()), retain_graph=True))
        model.zero_grad()
        loss.backward(create_graph=True)
        return sum(each.grad.square().sum() for each in model.parameters())

    return train(model, loss_of), slopes


def backward_pass_that_fails_and_is_repeated():
    model = mlp(4, 6, 6, 3)

    def loss_of(x, y):
        x.requires_grad_().register_hook(lambda _: 1 / 0)
        with contextlib.suppress(ZeroDivisionError):
            model(x).sum().backward()
        return F.cross_entropy(model(x.detach()), y)

    with small_buckets():
        return train(model, loss_of)


def argument_that_is_used_only_later():
    def forward(self, x, extra, step):
        return self.last(self.first(x) * (extra if step > 1 else 1.0))

    model, extra, steps = Net(forward), torch.ones(6, requires_grad=True), itertools.count(1)
    return train(model, lambda x, y: F.cross_entropy(model(x, extra, next(steps)), y)), extra.grad


def branch_on_the_largest_value():
    def forward(self, x):
        hidden = self.first(x / 9 if x.max() > 9 else x)
        return self.last(hidden / hidden.abs().amax(0) - hidden.min())

    model, peaks = Net(forward), iter([0, 0, 20])
    return train(model, lambda x, y: F.cross_entropy(model(with_peak(x, next(peaks))), y))


def flattened_output_that_starts_at_zero():
    model = Net(lambda self, x: self.last(self.first(x)).transpose(0, 1).reshape(-1, 3))
    nn.init.zeros_(model.last.weight)
    return train(model, lambda x, y: F.cross_entropy(model(torch.stack([x, -x], 1)), y.repeat(2)))


def gradients_of_a_hidden_layer():
    model, seen = Net(lambda self, x: (hidden := self.first(x).tanh(), self.last(hidden))), []

    def loss_of(x, y):
        hidden, logits = model(x)
        loss = F.cross_entropy(logits, y) + hidden.square().mean()
        seen.append(torch.autograd.grad(loss, hidden, retain_graph=True))
        hidden.register_hook(lambda gradient: gradient / gradient.norm())
        hidden.retain_grad()
        loss.backward(retain_graph=True)
        seen.append(hidden.grad.clone())
        return loss

    with everything_is_large():
        large = train(model, loss_of)
    return large, train(model, loss_of), seen


def jacobian_in_one_pass():
    return torch.autograd.functional.jacobian(mlp(4, 2), torch.randn(6, 4), vectorize=True)


def record_that_begins_later():
    def forward(self, x):
        self.calls += 1
        if self.calls == 3:
            self.sizes.append(round(x.std().item(), 6))
        return self.last(self.first(x))

    model = Net(forward, calls=0, sizes=[])
    return train(model), model.sizes


def models_of_several_folds():
    weights = []
    with small_buckets():
        for _ in range(2):
            model = train(mlp(4, 6, 3))[0]
            train(model[0].requires_grad_(False) and model)
            weights.append(weakref.ref(model[2].weight))
    del model
    gc.collect()
    return [each() is None for each in weights]


def counters_that_are_hard_to_find():
    model, counts, log = mlp(4, 3), numpy.zeros(1), []
    model.note = log.append

    def hook(module, inputs, output, calls=[]):  # noqa: B006
        counts[0] += 1
        calls.append(1)
        model.note(1)

    model[0].register_forward_hook(hook)
    return train(model), counts, log, hook.__defaults__


def sparse_embedding():
    model = nn.Embedding(20, 3, sparse=True)
    optimiser = torch.optim.SparseAdam(model.parameters(), 0.1)
    return train(model, lambda x, y: model(torch.randint(20, y.shape)).relu().sum(), optimiser=optimiser)


def frozen_teacher_and_a_free_parameter():
    teacher, model = mlp(4, 6, 3).requires_grad_(False), nn.utils.spectral_norm(nn.Linear(4, 3))
    both = nn.ModuleList([model, nn.ParameterList([torch.ones(())])])
    result = train(both, lambda x, y: F.mse_loss(model(x) * both[1][0], teacher(x)))
    return result, copy.deepcopy(teacher)(torch.randn(6, 4))


def distribution_as_output():
    def forward(self, x):
        return torch.distributions.Normal(self.last(self.first(x)), self.scale.exp())

    model = Net(forward, scale=nn.Parameter(torch.zeros(3)))
    return train(model, lambda x, y: -model(x).log_prob(x[:, :3]).mean() + model(x).rsample().mean())


def random_numbers_for_the_whole_batch():
    def forward(self, x):
        hidden = self.first(x) * numpy.random.rand() + torch.randn(6)
        return self.last(hidden.tanh() if random.random() < 0.5 else hidden.sin())

    return train(Net(forward), rows=[8] * 6), random.random(), numpy.random.rand()


def closure_of_lbfgs():
    model, x = mlp(4, 3), torch.randn(9, 4)
    optimiser = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimiser.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    return optimiser.step(closure), model


def large_outputs():
    body, head, seen = mlp(4, 6), mlp(6, 3), []

    def loss_of(x, y):
        logits, targets = head(body(torch.randn(len(x), 5, 4))), torch.randint(3, (len(x), 5))
        shifted = logits[:, :-1].contiguous().view(-1, logits.size(-1))
        loss = F.cross_entropy(shifted / 2, targets[:, 1:].reshape(-1), ignore_index=1)
        loss = loss + F.nll_loss(logits.log_softmax(-1).transpose(1, 2), targets, reduction="none").mean()
        seen.append((logits.argmax(-1), logits.max(2).values, logits.transpose(0, 1).reshape(-1, 3).clone()))
        return loss

    with everything_is_large():
        return train(nn.ModuleList([body, head]), loss_of, rows=(8, 2, 7)), seen


def large_outputs_used_in_other_ways():
    class Square(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x * x)
        backward = staticmethod(lambda ctx, gradient: 2 * gradient * ctx.saved_tensors[0])

    model, seen = mlp(4, 6, 3), []

    def loss_of(x, y):
        changed, converted = model(x), model(x)
        changed[:, 0].mul_(2)
        seen.extend([torch.as_tensor(converted, dtype=torch.float32), model(x).detach().numpy()])
        seen.extend([model(x).tolist(), f"{model(x)[0, 0]:.3f}", copy.deepcopy(model(x).detach())])
        return (
            F.cross_entropy(changed, y)
            + Square.apply(model(x)).sum()
            + torch.cat([converted, x[:, :3]]).std()
        )

    with everything_is_large():
        return train(model, loss_of), seen


# Trainings in which `model` must run whole.


def attention_between_rows():
    def forward(self, x):
        hidden = self.first(x)
        return self.last((hidden @ hidden.T).softmax(-1) @ hidden)

    return train(Net(forward))


def mixing_behind_a_gate_at_zero():
    gate = nn.Parameter(torch.zeros(()))
    return train(Net(lambda self, x: self.last(self.first(x + self.gate * x.roll(1, 0))), gate=gate))


def mixing_that_begins_later():
    def forward(self, x):
        self.calls += 1
        return self.last(self.first(x.flip(0) if self.calls > 3 else x))

    model = Net(forward, calls=0)
    return train(model, rows=[8] * 6), model.calls


def mixing_by_familiar_functions():
    def forward(self, x):
        self.calls, x = self.calls + 1, x[list(range(len(x)))]
        if self.calls > 3:
            x = x[list(range(len(x)))[::-1]]
        return self.last(self.first(x))

    return train(Net(forward, calls=0), rows=[8] * 6)


def mixing_at_random():
    def forward(self, x):
        hidden = self.norm(self.first(x))
        return self.last(hidden + hidden[torch.randperm(len(x))] if random.random() < 0.4 else hidden)

    return train(Net(forward, norm=nn.BatchNorm1d(6)), rows=[8] * 8), random.random()


def mixing_whose_weight_leaves_zero():
    model = Net(lambda self, x: self.last(self.first(x + self.weight * x.roll(1, 0))), weight=-0.5)

    def loss_of(x, y):
        model.weight += 0.5
        return F.cross_entropy(model(x), y)

    return train(model, loss_of)


def mixing_before_a_layer_at_zero():
    model = Net(lambda self, x: self.last(self.first(x + x.roll(1, 0))))
    nn.init.zeros_(model.last.weight)
    return train(model)


def mixing_behind_a_buffer_at_zero():
    model = Net(lambda self, x: self.last(self.first(x + self.gate * x.roll(1, 0))))
    model.register_buffer("gate", torch.zeros(()))
    return train(model, lambda x, y: (F.cross_entropy(model(x), y), model.gate.data.add_(0.5))[0])


def mixing_that_starts_below_rounding():
    model = Net(lambda self, x: self.last(self.first(x + self.weight * x.roll(1, 0))), weight=1e-11)

    def loss_of(x, y):
        loss = F.cross_entropy(model(x), y)
        model.weight = 0.5
        return loss

    return train(model, loss_of)


def batch_norm_in_chunks():
    def forward(self, x):
        return self.last(torch.cat([self.norm(each) for each in self.first(x).split(8)]))

    return train(Net(forward, norm=nn.BatchNorm1d(6)), rows=(16, 16))


def branch_on_a_norm():
    model = Net(lambda self, x: self.last(self.first(x / (9.0 if x.norm() > 15 else 1.0))))
    peaks = iter([0, 0, 20])
    return train(model, lambda x, y: F.cross_entropy(model(with_peak(x, next(peaks))), y))


def embedding_with_a_largest_norm():
    model = nn.Embedding(30, 3, max_norm=1)
    model.weight.data /= 9
    return train(model, lambda x, y: -model(torch.randperm(30)[:8]).sum() * 9, rows=[8] * 5)


def forward_mode_derivative():
    model, x = mlp(4, 3), torch.randn(6, 4)
    with torch.autograd.forward_ad.dual_level():
        output = torch.autograd.forward_ad.unpack_dual(model(torch.autograd.forward_ad.make_dual(x, -x)))
    return output.tangent


def counts_in_an_array():
    def forward(self, x):
        self.counts += (x.numpy()[:, :2] > 0).sum(0)
        return self.last(self.first(x))

    model = Net(forward, counts=numpy.zeros(2))
    return train(model), model.counts


def reductions_that_some_ranks_skip():
    def forward(self, x, y):
        loss = self.last(self.first(x)).square().mean()
        for label in range(2):
            if len(chosen := x[y == label]):
                loss = loss + self.first(chosen).mean() ** (label + 2)
        return loss

    model, labels = Net(forward), iter([torch.arange(16) // 4 % 2, torch.arange(16) // 8])
    return train(model, lambda x, y: model(x, next(labels)), rows=(16, 16))


def reduction_that_a_rank_skips_later():
    def forward(self, x):
        output = self.last(self.first(x))
        return output if len(x[x[:, 0] > 9]) else output - output.mean(0)

    model, peaks = Net(forward), iter([0, 20, 0])
    return train(model, lambda x, y: F.cross_entropy(model(with_peak(x, next(peaks))), y))


def error_for_one_row_that_the_loop_catches():
    model = Net(lambda self, x, tokens: self.last(self.embed(tokens)), embed=nn.Embedding(3, 6))
    peaks = iter([0, 9, 0])

    def loss_of(x, y):
        try:
            return F.cross_entropy(model(x, with_peak(y, next(peaks))), y)
        except IndexError:
            return F.cross_entropy(model(x, y), y) * 2

    return train(model, loss_of)


def mixing_by_sorted_random_numbers():
    return train(Net(lambda self, x: self.last(self.first(x + x[torch.rand(len(x)).argsort()]))))


def positions_by_row():
    return train(Net(lambda self, x: self.last(self.first(x) + torch.arange(len(x))[:, None] / 9)))


def divided_by_the_number_of_rows():
    return train(Net(lambda self, x: self.last(self.first(x)) / len(x)))


def batch_size_as_a_literal():
    return train(Net(lambda self, x: self.last(self.first(x.view(8, 4)))), rows=(8, 8))


def record_of_rows():
    model = Net(lambda self, x: self.seen.append(x) or self.last(self.first(x)), seen=[])
    return train(model), model.seen


def argument_changed_in_place():
    model = Net(lambda self, x: self.last(self.first(x.mul_(2))))
    return train(model, lambda x, y: F.cross_entropy(model(x), y) * x.mean())


def gradients_clamped_by_a_hook():
    model = mlp(4, 3)
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
    return train(model)


def checkpoint_around_the_model():
    model = mlp(4, 6, 3)
    return train(model, lambda x, y: checkpoint_sequential(model, 2, x, use_reentrant=False).square().mean())


def edges_of_a_graph():
    model, edges = (
        Net(lambda self, x, edges: self.last(self.first(x)[edges].sum(0))),
        torch.randint(8, (2, 8)),
    )
    return train(model, lambda x, y: F.cross_entropy(model(x, edges), y), rows=(8, 8))


def towers_of_a_contrastive_model():
    model = Net(lambda self, x: self.left(x) @ self.right(x).T, left=mlp(4, 6, 3), right=mlp(4, 6, 3))
    return train(model, lambda x, y: F.cross_entropy(model(x), torch.arange(len(x))))


# Trainings whose results are equal only up to rounding in a lower precision, or in distribution.


def many_batch_norms():
    torch.set_default_dtype(torch.float32)
    layers = [part for _ in range(12) for part in (nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4))]
    return train(nn.Sequential(*layers), rows=[16])[1]


def autocast_with_a_scaler():
    torch.set_default_dtype(torch.float32)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))
    optimiser, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 2.0**127)
    for _ in range(8):
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.cross_entropy(model(torch.randn(16, 4)), torch.randint(3, (16,))) * 32
        optimiser.zero_grad()
        scaler.scale(loss / 32 if scaler.get_scale() < 2**126 else loss).backward()
        scaler.step(optimiser)
        scaler.update()
    return model, scaler.get_scale()


def compiled():
    """Returns the results, and whether each model's first layer ran in a compiled graph."""
    codes = []

    def backend(graph, _):
        codes.append(graph.code)
        return graph.forward

    def forward(self, x, y):
        return F.cross_entropy(self.last(self.norm(self.first(x))), y)

    with_norm = torch.compile(Net(forward, norm=nn.BatchNorm1d(6)), backend=backend, fullgraph=True)
    in_step = mlp(4, 3)
    step = torch.compile(lambda x, y: F.cross_entropy(in_step(x), y), backend=backend)
    results = []
    for model, loss_of in ((with_norm, with_norm), (in_step, step)):
        codes.clear()
        results.append((train(model, loss_of, rows=[8] * 3), any("linear" in each for each in codes)))
    return results


def language_model_with_an_adapter():
    import peft
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=3000, **sizes))
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    is_unpadded = itertools.cycle([1, 1, 0])

    def loss_of(x, y):
        tokens, mask = torch.randint(3000, (len(x), 7)), (torch.arange(7) < 3 + 2 * y[:, None]).long()
        mask = mask | next(is_unpadded)
        labels = tokens.where(mask > 0, -100)
        return model(input_ids=tokens, attention_mask=mask, labels=labels, output_hidden_states=True).loss

    result = train(model, loss_of)
    model.gradient_checkpointing_enable()
    return (
        result,
        train(model.train(), loss_of),
        model.eval().generate(torch.randint(3000, (4, 3)), max_length=6),
    )


def dropout():
    """Returns the masks of dropout, a number that the model drew for the batch, and the next shuffle."""

    def forward(self, x):
        return checkpoint(lambda: (F.dropout(x * self.scale), torch.rand([]) * x), use_reentrant=False)

    model = Net(forward, scale=nn.Parameter(torch.ones(500)))
    masks, numbers = zip(
        *(model(torch.ones(6, 500) + torch.arange(6)[:, None] * 1e-9) for _ in range(2)), strict=True
    )
    torch.stack(masks).sum().backward()
    return torch.cat(masks).round(), model.scale.grad, torch.stack(numbers)[..., 0], torch.randperm(20)


# Trainings that must be stopped.


def rank():
    import os

    return int(os.environ["DTRAIN_RANK"])


def without_a_module():
    weight = torch.ones(4, 3, requires_grad=True)
    train(None, lambda x, y: F.cross_entropy(x @ weight, y), [8] * 5, torch.optim.SGD([weight], 0.1))


def one_row_at_a_time():
    model = mlp(4, 3)
    train(model, rows=[1] * 5)


def other_batches_on_each_rank():
    model = mlp(4, 3)
    train(model, lambda x, y: F.cross_entropy(model(x.roll(rank(), 0)), y))


def other_labels_on_each_rank():
    model = mlp(4, 3)
    train(model, lambda x, y: F.cross_entropy(model(x), y.roll(rank())))


def backward_pass_that_fails_on_one_rank():
    model = mlp(4, 3)
    with contextlib.suppress(ZeroDivisionError):
        output = model(torch.randn(8, 4))
        output.register_hook(lambda gradient: gradient * (1 / rank()))
        output.sum().backward()


def mixing_that_begins_on_the_same_line():
    model = Net(lambda self, x: self.last(self.first(x + max(0, self.step - 9) * x.roll(1, 0))), step=0)

    def loss_of(x, y):
        model.step += 1
        return F.cross_entropy(model(x), y)

    train(model, loss_of, rows=[8] * 40)


def backward_pass_in_a_thread():
    from concurrent.futures import ThreadPoolExecutor

    ThreadPoolExecutor().submit(mlp(4, 3)(torch.randn(8, 4)).sum().backward).result()


def more_steps_on_one_rank():
    from jupyter_dtrain.runtime.distribute import state

    train(mlp(4, 3), rows=[8] * (2 + rank()))
    state.stop()
