import pytest

from jupyter_dtrain import JobSpec
from jupyter_dtrain.backends.local.gpus import lay_out


@pytest.mark.parametrize(
    ("flags", "gpus", "expected", "note"),
    [
        ({}, "", [(1, None)], ""),
        ({}, "0123", [(4, "0,1,2,3")], ""),
        ({"nodes": 2}, "0123", [(2, "0,1"), (2, "2,3")], ""),
        ({"procs": 2}, "01234567", [(2, "0,1")], ""),
        ({"nodes": 2, "procs": 1}, "0123", [(1, "0"), (1, "1")], ""),
        ({"procs": 1, "accelerator": "gpu:3"}, "0123", [(1, "0,1,2")], "whatever their type"),
        ({}, ["MIG-a", "MIG-b"], [(1, "MIG-a")], "MIG slices"),
        ({"procs": 2}, ["MIG-a", "MIG-b"], [(2, "MIG-a,MIG-b")], "MIG slices"),
        ({}, ["MIG-a", "GPU-b"], [(1, "GPU-b")], ""),
        ({"procs": 2}, "0", [(2, "")], "fewer GPUs (1) than the job has ranks"),
        ({"accelerator": "A100:2"}, "", [(2, None)], "Ignored --accelerator A100:2"),
        ({"accelerator": "T4"}, "35", [(1, "3")], "whatever their type"),
        ({"accelerator": "none"}, "01", [(1, "")], ""),
    ],
)
def test_nodes_share_the_gpus(flags, gpus, expected, note):
    layout = lay_out(JobSpec(**flags).resolved_pools(), "torch", list(gpus))
    assert [(node.procs, node.env.get("CUDA_VISIBLE_DEVICES")) for node in layout.nodes] == expected
    assert note in "".join(layout.notes)
    assert bool(note) == bool(layout.notes)


def test_tensorflows_one_process_gets_them_all_and_only_gpus_that_were_asked_for_must_work():
    [node] = lay_out(JobSpec(procs=4).resolved_pools(), "tensorflow", ["0", "1"]).nodes
    assert (node.env, node.gpus) == ({"CUDA_VISIBLE_DEVICES": "0,1"}, 0)
    assert lay_out(JobSpec(accelerator="gpu").resolved_pools(), "torch", ["0", "1"]).nodes[0].gpus == 1
