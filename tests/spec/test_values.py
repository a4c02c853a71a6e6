import dataclasses
import pickle
from datetime import timedelta

import pytest

from jupyter_dtrain import DTrainError, JobSpec, Pool
from jupyter_dtrain.spec.values import Range

GIB = 1 << 30


@pytest.mark.parametrize("spelling", ["16G", "16g", "16GB", "16GiB", "16Gi", "16 GiB", "16384M", 16 * GIB])
def test_sizes(spelling):
    assert JobSpec(disk=spelling).disk == 16 * GIB


@pytest.mark.parametrize(
    "spelling",
    [
        "90m",
        "1h30m",
        "1H30M",
        "90 MIN",
        "1h 30m",
        "1.5h",
        "90 min",
        "5400",
        5400,
        "1:30:00",
        timedelta(minutes=90),
    ],
)
def test_durations(spelling):
    assert JobSpec(timeout=spelling).timeout == 5400


@pytest.mark.parametrize(
    ("spelling", "meaning"),
    [
        ("a100", "A100:1"),
        ("A100:2", "A100:2"),
        ("2xA100", "A100:2"),
        ("NVIDIA_TESLA_T4", "T4:1"),
        ("a100-80g:8", "A100-80GB:8"),
        ("A100_40GB", "A100:1"),
        ("gpu:2", "gpu:2"),
        ("none", "none"),
    ],
)
def test_accelerators(spelling, meaning):
    assert str(JobSpec(accelerator=spelling).accelerator) == meaning


def test_requests_and_limits():
    spec = JobSpec(cpus="500m:2", memory="1G:2G")
    assert (spec.cpus, spec.memory) == (Range(0.5, 2), Range(GIB, 2 * GIB))


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({"nodes": 0}, "whole number from 1"),
        ({"procs": "two"}, "whole number"),
        ({"procs": True}, "whole number"),
        ({"memory": 16}, "such as 16G"),
        ({"memory": "2G:1G"}, "request is above the limit"),
        ({"timeout": "soon"}, "expected a duration"),
        ({"timeout": "6M"}, "6M could be minutes or months. Write 6min, or days, as in 180d."),
        ({"timeout": "1.5 M 2d"}, "minutes or months"),
        ({"timeout": "6mo"}, "The largest unit is w"),
        ({"timeout": "-1h"}, "expected a duration"),
        ({"accelerator": "A100:many"}, "count after the colon"),
        ({"framework": "troch"}, "Did you mean torch?"),
        ({"pull": "model.weight"}, "name of a variable"),
        ({"env": "NO_VALUE"}, "NAME=VALUE"),
        ({"pool": "primary:replicas=2"}, "exactly one primary"),
        ({"pool": "worker:machin=n1"}, "Did you mean machine?"),
        ({"nodse": 2}, "Did you mean nodes?"),
    ],
)
def test_bad_values_say_what_would_be_right(flags, said):
    with pytest.raises(DTrainError) as refusal:
        JobSpec(**flags)
    assert said in str(refusal.value)


def test_an_error_never_repeats_what_may_be_a_secret():
    with pytest.raises(DTrainError) as refusal:
        JobSpec(secret="sk-live-123", env="sk-live-123")
    assert "sk-live" not in str(refusal.value)


def test_pools_refine_the_shape_flags():
    spec = JobSpec(
        nodes=3,
        accelerator="T4",
        pools=["primary:accelerator=none", Pool("ps", replicas=2, machine="small"), "worker:procs=4"],
    )
    assert [(p.role, p.replicas, p.procs, str(p.accelerator), p.machine) for p in spec.resolved_pools()] == [
        ("primary", 1, None, "none", None),
        ("worker", 2, 4, "T4:1", None),
        ("parameter-server", 2, None, "None", "small"),
    ]


def test_a_spec_is_a_frozen_value():
    spec = JobSpec(nodes=2, env={"A": 1}, pool="worker:procs=2")
    assert spec == pickle.loads(pickle.dumps(spec)) == spec.replace()
    assert spec.replace(nodes=3).nodes == 3
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.nodes = 5
