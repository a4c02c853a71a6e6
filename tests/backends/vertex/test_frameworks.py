"""Pool shapes that really train, and the examples, on the stand-in for Vertex."""

import json
import re
import shutil

import pytest

import jupyter_dtrain as dtrain
from tests.support.jobs import failure_of, require_model, submit, write
from tests.support.notebooks import EXAMPLES, papermill

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_parameter_servers_and_an_evaluator(vertex):
    job = submit(
        """
        import tensorflow as tf
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        checkpoints = os.environ["AIP_CHECKPOINT_DIR"]
        if resolver.task_type in ("worker", "ps"):
            tf.distribute.Server(resolver.cluster_spec(), resolver.task_type, resolver.task_id, "grpc").join()
        elif resolver.task_type == "evaluator":
            path = next(tf.train.checkpoints_iterator(checkpoints, timeout=600))
            weight = tf.train.load_variable(path, "weight/.ATTRIBUTES/VARIABLE_VALUE")
            print("evaluated", round(float(weight)))
        else:
            strategy = tf.distribute.ParameterServerStrategy(resolver)
            with strategy.scope():
                weight = tf.Variable(0.0)

            @tf.function
            def step():
                def descend():
                    with tf.GradientTape() as tape:
                        loss = (weight - 3.0) ** 2
                    weight.assign_sub(0.1 * tape.gradient(loss, weight))
                strategy.run(descend)

            coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
            for _ in range(50):
                coordinator.schedule(step)
            coordinator.join()
            tf.train.Checkpoint(weight=weight).save(checkpoints + "last")
            learned, home = float(weight), weight.device
        """,
        nodes=2,
        pool=["parameter-server", "evaluator"],
        pull="learned,home",
        **vertex.flags,
    )
    assert job.result("learned") == pytest.approx(3, abs=0.01)
    assert "/job:ps/" in job.result("home")
    assert "evaluated 3" in job.logs(3)
    assert "checkpoints/checkpoint" in job.artifacts()


def test_jax(vertex):
    code = """
        import jax
        from jax.experimental import multihost_utils
        gathered = multihost_utils.process_allgather(jax.numpy.array(jax.process_index() + 1)).tolist()
        """
    assert submit(code, nodes=2, pull="gathered", **vertex.flags).result("gathered") == [1, 2]


def test_the_failure_of_keras_3_under_several_workers_is_explained(project):
    code = """
        import numpy as np, tensorflow as tf
        with tf.distribute.MultiWorkerMirroredStrategy().scope():
            model = tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Dense(1)])
            model.compile("sgd", "mse")
        model.fit(np.ones((8, 1)), np.ones((8, 1)))
        """
    assert "TF_USE_LEGACY_KERAS=1" in failure_of(submit(code, nodes=2))


def run_example(name, vertex, *parameters):
    settings = {key: value for key, value in vertex.flags.items() if key != "backend"}
    write(
        "dtrain.toml",
        "[defaults]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()),
    )
    shutil.copy(EXAMPLES / name, "in.ipynb")
    code, outputs = papermill("-p", "backend", "vertex", "-p", "size", "small", *parameters)
    assert code == 0, outputs[-1]
    return "".join(output.get("text", "") for output in outputs)


@pytest.mark.example
def test_the_bert_example(vertex, google):
    require_model("distilbert/distilbert-base-uncased")
    printed = run_example("03-bert-reduction-server.ipynb", vertex)
    assert float(re.search(r"held-out reviews: ([\d.]+)%", printed)[1]) >= 90
    assert "reductionserver" in json.dumps(google.jobs[0]["jobSpec"]["workerPoolSpecs"][2])
    assert "model/model.safetensors" in dtrain.get_job().artifacts()


@pytest.mark.example
def test_the_tensorflow_example(vertex, google, base_image):
    repository = f"{base_image.partition('/')[0]}/jobs"
    printed = run_example(
        "04-tensorflow.ipynb", vertex, "-p", "image_repo", repository, "-p", "image", base_image
    )
    scores = [float(score) for score in re.findall(r"held-out digits: ([\d.]+)%", printed)]
    assert (len(scores), min(scores) >= 90) == (3, True)
    assert '"acceleratorType": "TPU_V3"' in printed
    assert [job["state"] for job in google.jobs] == ["JOB_STATE_SUCCEEDED"] * 3
    assert len(google.models) == 1
