"""Objects that a cell changes keep their identity, so later cells see what they see without the line."""

import subprocess
import sys

import pytest

import jupyter_dtrain as dtrain


def size_of_results(store):
    newest = store.folder(dtrain.list_jobs()[0].id)
    return sum(file.stat().st_size for file in newest.results.iterdir())


def test_containers_and_instances(twins):
    twins.run(
        """
        import collections, dataclasses, io, itertools, random, threading, types
        @dataclasses.dataclass(slots=True)
        class Point:
            x: int
            y: list
        class Copying:
            def __init__(self): self.items, self.lock = [1], threading.Lock()
            def __getstate__(self): return {"items": list(self.items)}
            def __setstate__(self, state): self.items, self.lock = state["items"], threading.Lock()
        class Tally:
            made = 0
            def __init__(self): Tally.made += 1
        def counter():
            n = 0
            def tick():
                nonlocal n
                n += 1
                return n
            return tick
        table, order, long = {"a": 1, "b": 2, "c": 3}, collections.OrderedDict(a=1, b=2), list(range(5000))
        seen, queue, counts = {"x", "y"}, collections.deque([1], 3), collections.defaultdict(list)
        point, copying, tick, pair = Point(1, []), Copying(), counter(), ([], "fixed")
        raw, text, dice, rest = bytearray(b"ab"), io.StringIO(), random.Random(1), iter([1, 2, 3])
        numbers, gone, also_gone = itertools.count(), [1], 2
        held = [table, order, long, seen, queue, counts, point, tick, pair, raw, text, dice, rest, gone]
        lock = copying.lock
        """
    )
    twins.submit(
        """
        table["b"] = table.pop("a"); table["a"] = [table]; order.move_to_end("a"); long[7] = -1; long += [0]
        seen.remove("x"); seen.add("z"); queue.extend([2, 3, 4]); counts["k"].append(point)
        point.x += 1; point.y.append(pair); pair[0].append(1); copying.items.append(2); tick(); Tally()
        raw += b"c"; text.write("hi"); dice.random(); next(rest); next(numbers)
        gone.append(2); del gone
        also_gone = 3; del also_gone
        """
    )
    twins.agree_on(
        "repr([table, order, long, sorted(seen), queue, counts, point, pair, raw, held[-1]])",
        "[each is mine for each, mine in zip(held, (table, order, long, seen, queue, counts, point, tick))]",
        "table['a'][0] is table, counts['k'][0] is point, point.y[0] is pair, copying.lock is lock",
        "copying.items, tick(), Tally.made, text.getvalue(), dice.random(), next(rest), next(numbers)",
        "'gone' in globals(), 'also_gone' in globals()",
    )


def test_definitions_and_imports(twins):
    twins.run("scale = 2\nclass Base:\n    def get(self): return 1\nold = Base()")
    twins.submit(
        """
        import xml.dom.minidom, math as m
        from os import environ
        from sys import path_hooks
        def scaled(x): return x * scale
        class Child(Base):
            def get(self): return super().get() + 1
        Base.extra = lambda self: m.floor(2.5)
        child = Child()
        """
    )
    twins.run("scale = 10\nimport os, sys")
    twins.agree_on(
        "scaled(1), child.get(), old.extra(), isinstance(child, Base), type(child) is Child",
        "xml.dom.minidom.__name__, environ is os.environ, path_hooks is sys.path_hooks",
    )
    twins.write({"src/nets.py": "class Net: size = 3"})
    twins.submit("sys.path.append('src'); import nets\nnet, again = nets.Net(), scaled(child.get())")
    assert twins.agree_on("net.size") == 3
    assert twins.agree_on("again") == 20


def test_the_users_own_modules(twins):
    module = """
        STEPS, CONFIG = 0, {"seen": []}
        class Registry:
            names = []
        def step():
            global STEPS
            STEPS += 1
            CONFIG["seen"].append(STEPS)
        """
    twins.write({"kit.py": module, "late.py": module})
    twins.run("import kit\nseen = kit.CONFIG['seen']")
    twins.submit(
        "import late\nkit.step(); late.step(); kit.Registry.names.append('a'); kit.NEW = seen2 = [1]"
    )
    twins.submit("kit.step()")
    twins.agree_on("kit.STEPS, seen, kit.Registry.names, kit.NEW is seen2, late.STEPS, late.CONFIG")
    twins.submit("config = kit.CONFIG; kit.step()")
    twins.submitting.run("assert dtrain.get_job().result('config') is not config")
    twins.agree_on("kit.STEPS, seen")
    elsewhere = "import jupyter_dtrain as dtrain; print(dtrain.list_jobs()[0].result('config'))"
    assert subprocess.check_output([sys.executable, "-c", elsewhere], text=True) == "{'seen': [1, 2, 3]}\n"


@pytest.mark.slow
def test_arrays_frames_and_estimators(twins):
    twins.run(
        """
        import numpy as np, pandas as pd, random
        from sklearn.ensemble import RandomForestRegressor
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler
        np.random.seed(0); random.seed(0)
        grid, lone = np.arange(12.0).reshape(3, 4), np.arange(10)
        row, column, every_other, boxes = grid[0], grid[:, 1], lone[::2], np.array([[], None], object)
        frame = pd.DataFrame({"a": [1, 2], "b": ["x", "y"]})
        backup, rng, flat = frame[:], np.random.default_rng(0), np.zeros(4)
        pipeline = make_pipeline(StandardScaler(), RandomForestRegressor(3))
        scaler, held = pipeline[0], [frame, rng, flat]
        """
    )
    for _ in range(2):
        twins.submit(
            """
            grid += 1; every_other *= 2; boxes[0].append(1); boxes[1] = "new"; flat.shape = (2, 2)
            frame.loc[0, "a"] += 10; frame["c"] = rng.random(2)
            corner, top = grid[:2, :2], frame[:1]
            pipeline.fit(grid, np.random.rand(3)); random.random()
            """
        )
    twins.run("corner[0, 0] = -1\ntop.iloc[0, 0] = -1")
    twins.agree_on(
        "[each.tolist() for each in (grid, row, column, lone, boxes, held[2])]",
        "held[0].to_dict(), backup.to_dict(), held[1].random(), np.random.rand(), random.random()",
        "scaler.mean_.tolist(), pipeline.predict(grid).tolist()",
    )


@pytest.mark.slow
def test_a_model_goes_on_training_wherever_it_is_next_trained(twins, store):
    twins.run(
        """
        import torch
        from torch import nn
        torch.manual_seed(0); torch.set_num_threads(1)
        X = torch.randn(32, 512); y = X.sum(1, keepdim=True)
        base = nn.Linear(512, 512).requires_grad_(False)
        model = nn.Sequential(base, nn.BatchNorm1d(512), nn.Dropout(), nn.Linear(512, 1))
        optimizer = torch.optim.Adam(model[1:].parameters(), 0.01)
        weights, column = model.state_dict(), model[3].weight.data[:, ::2]
        as_numpy = model[3].bias.detach().numpy()
        def train():
            for _ in range(3):
                optimizer.zero_grad(); (model(X) - y).square().mean().backward()
                optimizer.step(); schedule.step()
        def total(tensors): return round(sum(each.double().sum().item() for each in tensors), 4)
        """
    )
    twins.submit(
        """
        import copy
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        train()
        live, best = model.state_dict(), copy.deepcopy(model.state_dict())
        """
    )
    assert size_of_results(store) < 512 * 512 * 4 // 4  # of the frozen layer, of which there are two copies
    twins.run("train()")
    twins.submit("train(); model.eval(); model[3].bias.data = model[3].bias.data + 1")
    twins.agree_on(
        "total(model.parameters()), total(weights.values()), total([column]), round(float(as_numpy[0]), 5)",
        "total(live.values()), total(best.values()), total(each.grad for each in model[1:].parameters())",
        "model.training, schedule.get_last_lr(), optimizer.param_groups[0]['params'][0] is model[1].weight",
        "total(optimizer.state[model[3].weight].values()), torch.rand(1).item()",
    )
    before = twins.agree_on("total(model.parameters())")
    twins.submitting.run("other = dtrain.get_job().result('model'); other[3].weight.data += 1")
    assert twins.agree_on("total(model.parameters())") == before
    assert twins.submitting.value("total(other.parameters())") == pytest.approx(before + 512, abs=0.01)

    twins.submit("model(X).sum();")
    assert size_of_results(store) < 100_000

    twins.run("dice = torch.Generator().manual_seed(3)")
    twins.submit("torch.rand(1, generator=dice); model.double(); out = model(X.double()).sum()")
    twins.agree_on("torch.rand(1, generator=dice).item(), str(model[3].bias.grad.dtype), out.requires_grad")
    with pytest.raises(AssertionError, match="graph stayed in the job"):
        twins.submitting.run("out.backward()")


@pytest.mark.slow
def test_a_keras_model_is_compiled_and_fitted_in_place(twins):
    twins.run(
        """
        import keras, numpy as np
        keras.utils.set_random_seed(0)
        X = np.random.rand(16, 2); y = X.sum(1)
        model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
        layer, callbacks = model.layers[0], [keras.callbacks.CSVLogger("log.csv")]
        """
    )
    twins.submit(
        """
        model.compile('adam', 'mse')
        callbacks.append(keras.callbacks.EarlyStopping('loss', min_delta=99))
        history = model.fit(X, y, epochs=3, verbose=0, shuffle=False, callbacks=callbacks)
        """
    )
    twins.agree_on("model.history is history, history.model is model, model.stop_training")
    twins.run("model.fit(X, y, verbose=0, shuffle=False, callbacks=callbacks)")
    twins.agree_on(
        "layer.kernel.numpy().round(5).tolist(), int(model.optimizer.iterations)",
        "len(history.history['loss'])",
    )


TRAINER = """
arguments = TrainingArguments("out", max_steps=2, report_to="none", save_strategy="no", disable_tqdm=True)
trainer = Trainer(model, arguments, train_dataset=rows)
"""


@pytest.mark.slow
def test_a_trainer_trains_on_wherever_it_was_made(twins):
    twins.run(
        """
        import torch
        from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
        torch.manual_seed(0); torch.set_num_threads(1)
        config = BertConfig(vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1)
        model = BertForSequenceClassification(config)
        rows = [{"input_ids": [n, 1], "labels": n % 2} for n in range(8)]
        """
    )
    weights = "[round(each, 5) for each in model.classifier.weight[0].tolist()], trainer.state.global_step"
    twins.submit(TRAINER + "trainer.train();")
    twins.run("trainer.train()")
    twins.agree_on(weights)
    twins.run(TRAINER)
    twins.submit("trainer.train();")
    twins.agree_on(weights)
    twins.run("trainer.train()")
    twins.agree_on(weights)


@pytest.mark.gpu
@pytest.mark.slow
def test_a_model_on_a_gpu_is_updated_there(twins):
    twins.run("import torch")
    if not twins.agree_on("torch.cuda.is_available()"):
        pytest.skip("needs a GPU")
    twins.run("torch.manual_seed(0)\nnets = [torch.nn.BatchNorm1d(2).cuda(), torch.nn.BatchNorm1d(2)]")
    twins.submit(
        """
        optimizers = [torch.optim.Adam(net.cuda().parameters()) for net in nets]
        for net, optimizer in zip(nets, optimizers):
            net(torch.randn(4, 2).cuda()).square().sum().backward(); optimizer.step()
        """
    )
    twins.run("for optimizer in optimizers: optimizer.step()")
    twins.agree_on(
        "[(each.device.type, each.tolist()) for net in nets for each in net.state_dict().values()]"
    )


def test_a_module_that_the_cell_imports_first_makes_nothing_else_count_as_changed(twins):
    twins.write({"layers.py": "def stack(sizes=()):\n    return len(sizes)\nSHAPE = ()"})
    twins.run("import random\nrng = random.Random(1); samplers = {'train': rng}")
    twins.submit("import layers\ndraw = rng.random() + layers.stack()")
    twins.agree_on("draw, samplers['train'] is rng, samplers['train'].random()")


def test_none_comes_back_as_none_after_the_notebook_has_blocked_an_import(twins):
    twins.run("import sys\nsys.modules['blocked'] = None\nstart = [1]")
    twins.submit("made = [*start, None]")
    twins.agree_on("made")
