"""`Trainer` multiplies a loss by the number of ranks, which is right only if the model used its count."""

import types

import pytest


@pytest.mark.parametrize(("uses_count", "expected"), [(True, 3.0), (False, 6.0)])
def test_only_a_loss_that_ignores_the_count_is_scaled_back(uses_count, expected):
    import torch

    from jupyter_dtrain.runtime.libraries.worlds.loss_scale import compute_loss

    class Trainer:
        model_accepts_loss_kwargs = True
        args = types.SimpleNamespace(average_tokens_across_devices=True)
        accelerator = types.SimpleNamespace(
            num_processes=2, distributed_type=types.SimpleNamespace(value="MULTI_CPU")
        )

    def original(trainer, model, num_items_in_batch):
        count = num_items_in_batch.to(num_items_in_batch.device, copy=True)
        return 2 * (model.weight.sum() / count if uses_count else model.weight.sum())

    trainer, model = Trainer(), torch.nn.Linear(6, 1)
    torch.nn.init.ones_(model.weight)
    for _ in range(2):
        loss = compute_loss(original, trainer, model, num_items_in_batch=torch.tensor(4))
        assert (type(loss), loss.item(), loss.requires_grad) == (torch.Tensor, expected, True)
