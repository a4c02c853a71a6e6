"""Runs notebooks in the styles of popular tutorials, with only the line added. The contract has the LSTM."""

import pytest

import jupyter_dtrain as dtrain
from tests.support.jobs import events, until
from tests.support.tutorials import IN_FLOAT64, assert_same_with_the_line, cells_of, shares_of

pytestmark = pytest.mark.slow

SHARES = {
    "cnn": [("net", True, [16, 16]), ("net", False, [25, 25])],
    "dcgan": [("netD", True, [8, 8]), ("netG", True, [8, 8]), ("netG", False, [5, 4])],
    "gpt": [("model", False, [4, 4]), ("model", True, [4, 4])],
    "fine_tune": [("model", True, [4, 4]), ("model", False, [8, 8])],
}


def test_tutorials_give_the_results_that_they_give_without_the_line(start_kernel, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    kernel = start_kernel()
    kernel.run(IN_FLOAT64)
    for name, shares in SHARES.items():
        job = assert_same_with_the_line(kernel, cells_of(name))
        assert shares_of(job) == shares
        assert len(events(job, "figure")) == (name == "cnn")


@pytest.mark.gpu
@pytest.mark.timeout(900)
def test_tutorials_give_those_results_on_gpus(kernel):
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    kernel.run(IN_FLOAT64)
    shape = "--nodes 2" if torch.cuda.device_count() > 1 else "--procs 2"  # or the ranks share the one GPU
    for name in ("lstm", *SHARES):
        cells = [cell.replace("--nodes 2", shape) for cell in cells_of(name)]
        if name in ("cnn", "fine_tune"):
            cells = [cell.replace(".to(device)", ".cuda()") for cell in cells]
        job = assert_same_with_the_line(kernel, cells, "--accelerator gpu", tolerance=1e-6)
        assert shares_of(job) and all(shares for _, _, shares in shares_of(job))


def test_large_outputs_come_back_plain_and_a_model_comes_back_however_its_job_ends(start_kernel, monkeypatch):
    monkeypatch.setenv("DTRAIN_STOP_GRACE", "30")
    kernel = start_kernel()
    kernel.run("""
        import copy, torch

        class Net(torch.nn.Linear):
            def forward(self, x):
                self.latest = super().forward(x)
                assert not is_broken, "in forward"
                return self.latest

        def step(model):
            logits = model(x)
            torch.nn.functional.cross_entropy(logits, y).backward()
            with torch.no_grad():
                model.weight -= model.weight.grad
            model.zero_grad()
            return logits

        def are_alike(*pairs):
            return all(type(one) is type(other) and one.allclose(other, atol=1e-5) for one, other in pairs)

        model, x, y, is_broken = Net(4, 5000), torch.randn(64, 4), torch.arange(64), False
        twin = copy.deepcopy(model)
        """)
    kernel.run("""
        %%dtrain submit --procs 2 --wait
        logits, nested = step(model), {"rows": [step(model).view(-1)]}
        assert type(logits) is not torch.Tensor
        torch.save(step(model), "logits.pt")
        step(model)
        """)
    assert dtrain.get_job().logs(0).startswith("tensor([[")
    kernel.run("""
        expected = [step(twin) for _ in range(4)]
        got = logits, nested["rows"][0].view(64, -1), torch.load("logits.pt"), model.latest
        assert are_alike(*zip(got, expected), (model.weight, twin.weight))
        """)

    error = kernel.error_of("""
        %%dtrain submit --procs 2 --wait
        logits = step(model).log_softmax(1)
        is_broken = True
        step(model)
        """)
    assert "in step" in error and "in forward\n    assert not" in error and "jupyter_dtrain/" not in error
    kernel.run("%dtrain pull")
    kernel.run("is_broken = False; step(twin); assert are_alike((model.weight, twin.weight))")
    assert "`logits` was spread over the ranks" in kernel.error_of("logits.sum()")

    kernel.run("""
        %%dtrain submit --procs 2
        while True:
            step(model)
            print("stepped")
        """)
    job = dtrain.get_job()
    until(lambda: "stepped" in job.logs())
    job.cancel()
    kernel.run("%dtrain pull")
    kernel.run("assert not are_alike((model.weight, twin.weight)); step(model)")
