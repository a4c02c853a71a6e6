import math

import pytest

from jupyter_dtrain.status.metric_parser import printed_metrics


@pytest.mark.parametrize(
    ("line", "step", "values"),
    [
        ("loss=0.31", None, {"loss": 0.31}),
        ("Loss: 0.31.", None, {"loss": 0.31}),
        ("loss = -2", None, {"loss": -2}),
        ("epoch 4 loss 0.31", 4, {"loss": 0.31}),
        ("kl=.5, loss=inf", None, {"kl": 0.5, "loss": math.inf}),
        ("train loss: 1e-3 | val loss: 2E+1", None, {"train loss": 0.001, "val loss": 20}),
        ("Test accuracy: 97.5%", None, {"test accuracy": 97.5}),
        ("Epoch 3/10 - loss: 0.31 - val_accuracy: 0.9", 3, {"loss": 0.31, "val_accuracy": 0.9}),
        (
            "{'loss': 0.31, 'learning_rate': '5e-05', 'epoch': 1.5}",
            1.5,
            {"loss": 0.31, "learning_rate": 5e-5},
        ),
        ('{"step": 7, "train/loss": 0.31}', 7, {"train/loss": 0.31}),
        ("Epoch [2/5], Step [100/600], Loss: 0.31", 100, {"loss": 0.31}),
        ("step=1 global_step=601 loss=0.31", 601, {"loss": 0.31}),
        ("Train Epoch: 1 [640/60000 (1%)]\tLoss: 0.31", 1, {"loss": 0.31}),
        (" 62%|██▏ | 31/50 [03:07<01:54,  6.03s/it, loss=0.31, lr=0.1]", None, {"loss": 0.31, "lr": 0.1}),
        ("Epoch 0: 5/9 [00:01, 4.2it/s, v_num=3, train_loss_step=0.31]", 0, {"train_loss_step": 0.31}),
        ("\x1b[1m5/5\x1b[0m \x1b[1m0s\x1b[0m 2ms/step - \x1b[32mloss\x1b[0m: 0.31\b\b", None, {"loss": 0.31}),
        ("loss=tensor(0.31, device='cuda:0', grad_fn=<NllLossBackward0>)", None, {"loss": 0.31}),
        ("loss=tensor(2.) acc=tensor([0.5])", None, {"loss": 2, "acc": 0.5}),
        ("loss: tf.Tensor(0.31, shape=(), dtype=float32)", None, {"loss": 0.31}),
        ("loss=np.float64(0.31) acc=Array(0.5, dtype=float32)", None, {"loss": 0.31, "acc": 0.5}),
        ("2026-01-02 10:11:12.5 INFO train.py:40 rank=0 loss=0.31 time=1.5", None, {"loss": 0.31}),
    ],
)
def test_metrics_are_found(line, step, values):
    assert list(printed_metrics(line)) == [(step, values)]


@pytest.mark.parametrize(
    "line",
    [
        "started at: 10:11:12.5 on date=2026-01-02",
        "elapsed: 3.5, step_time=0.2, waited=1.5s",
        "see https://example.com/run?loss=0.3&acc=0.5",
        "master=127.0.0.1:29500 localhost:8080 port=29500",
        "loss.py:12: UserWarning: 0.5 is odd",
        "pid=4242 rank: 3 world_size=4 cuda:0 seed=1 workers: 8",
        "torch: 2.5.1 python=3.11 version: 1.2",
        "  (1): BatchNorm2d(64, eps=1e-05, momentum=0.1)",
        "Adam(params, betas=(0.9, 0.99), lr=0.01)",
        "loss=tensor([0.1, 0.2])",
        "accuracy: 9800/10000, score: 1,234",
        "loss: information is missing",
        "ValueError: 0.5",
    ],
)
def test_noise_is_not(line):
    assert list(printed_metrics(line)) == []


def test_each_line_and_each_redraw_is_read():
    assert [values["loss"] for _, values in printed_metrics("loss=3\nloss=2\rloss=1")] == [3, 2, 1]


@pytest.mark.parametrize("piece", ["a", "1", "a=", "a(", "tensor(1,", "train ", "\x1b[", "loss=1.5 "])
def test_a_huge_line_is_passed_over(piece):
    assert list(printed_metrics(piece * 500_000 + "\nloss=1\n")) == [(None, {"loss": 1})]
