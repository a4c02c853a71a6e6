"""Trains on the payments in a bucket, with Ray Data and Ray Train, and saves the model there."""

import argparse
import os
import tempfile

import keras
import numpy as np
import pyarrow.fs
import ray
import tensorflow as tf
from network import FEATURES, build
from ray.train import RunConfig, ScalingConfig
from ray.train.tensorflow import TensorflowTrainer


def storage():
    return pyarrow.fs.S3FileSystem(
        access_key=os.environ["AWS_ACCESS_KEY_ID"],
        secret_key=os.environ["AWS_SECRET_ACCESS_KEY"],
        endpoint_override=os.environ["AWS_ENDPOINT_URL"],
        region=os.environ["AWS_DEFAULT_REGION"],
    )


def features_of(batch):
    return np.stack([batch[name] for name in FEATURES], axis=1).astype("float32")


def train_on_one_worker(config):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model, optimizer = build(config["mean"], config["variance"]), keras.optimizers.Adam(0.01)
        optimizer.build(model.trainable_variables)

    # Keras 3's `fit` does not work under this strategy, so the step is written out.
    def learn(features, labels):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(keras.losses.binary_crossentropy(labels, model(features)))
            share = loss / strategy.num_replicas_in_sync
        optimizer.apply(tape.gradient(share, model.trainable_variables), model.trainable_variables)
        return loss

    step = tf.function(lambda *batch: strategy.run(learn, batch))
    payments, is_first = ray.train.get_dataset_shard("train"), ray.train.get_context().get_world_rank() == 0
    for epoch in range(config["epochs"]):
        batches = payments.iter_batches(batch_size=64, drop_last=True)
        losses = [step(features_of(each), each["fraud"][:, None].astype("float32")) for each in batches]
        if is_first:
            print(f"epoch {epoch + 1}: loss {np.mean(losses):.4f}")

    if is_first:
        with tempfile.TemporaryDirectory() as folder:
            model.save(path := f"{folder}/model.keras")
            pyarrow.fs.copy_files(path, config["model"], destination_filesystem=storage())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", help="BUCKET/PATH, which holds train.csv")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()

    ray.init()
    payments = ray.data.read_csv(f"{arguments.folder}/train.csv", filesystem=storage()).materialize()
    sample = features_of(payments.take_batch(5000))
    TensorflowTrainer(
        train_on_one_worker,
        train_loop_config={
            "mean": sample.mean(axis=0).tolist(),
            "variance": sample.var(axis=0).tolist(),
            "epochs": arguments.epochs,
            "model": f"{arguments.folder}/model.keras",
        },
        datasets={"train": payments},
        scaling_config=ScalingConfig(num_workers=arguments.workers),
        run_config=RunConfig(storage_path=f"{arguments.folder}/runs", storage_filesystem=storage()),
    ).fit()


if __name__ == "__main__":
    main()
