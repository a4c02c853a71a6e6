"""Which machines exist, and which accelerators go with each."""

import re

CPU_ONLY = re.compile(
    r"e2-(standard-(4|8|16|32)|highmem-(2|4|8|16)|highcpu-(16|32))"
    r"|n[24]-(standard-(4|8|16|32|48|64|80)|highmem-(2|4|8|16|32|48|64|80)|highcpu-(16|32|48|64|80))"
    r"|c2-standard-(4|8|16|30|60)|m1-(ultramem-(40|80|160)|megamem-96)"
)
N1 = re.compile(r"n1-(standard-(4|8)|highmem-(2|4|8)|(standard|highmem|highcpu)-(16|32|64|96))")
# By CPU count: the GPU counts for T4 or P4, for V100, and for P100.
N1_GPUS = {
    8: ((1, 2, 4), (1, 2, 4, 8), (1, 2, 4)),
    16: ((1, 2, 4), (2, 4, 8), (1, 2, 4)),
    32: ((2, 4), (4, 8), (2, 4)),
    64: ((4,), (8,), ()),
    96: ((4,), (8,), ()),
}
BUILT_IN_GPUS = {
    **{f"a2-highgpu-{n}g": ("NVIDIA_TESLA_A100", n) for n in (1, 2, 4, 8)},
    "a2-megagpu-16g": ("NVIDIA_TESLA_A100", 16),
    **{f"a2-ultragpu-{n}g": ("NVIDIA_A100_80GB", n) for n in (1, 2, 4, 8)},
    **{f"a3-highgpu-{n}g": ("NVIDIA_H100_80GB", n) for n in (1, 2, 4, 8)},
    "a3-megagpu-8g": ("NVIDIA_H100_MEGA_80GB", 8),
    "a3-ultragpu-8g": ("NVIDIA_H200_141GB", 8),
    "a4-highgpu-8g": ("NVIDIA_B200", 8),
    "a4x-highgpu-4g": ("NVIDIA_GB200", 4),
    **{f"g2-standard-{cpus}": ("NVIDIA_L4", 1) for cpus in (4, 8, 12, 16, 32)},
    **{f"g2-standard-{12 * n}": ("NVIDIA_L4", n) for n in (2, 4, 8)},
    **{f"g4-standard-{48 * n}": ("NVIDIA_RTX_PRO_6000", n) for n in (1, 2, 4, 8)},
}
_SLICES = {"1t": ["1x1"], "8t": ["2x4"], "4t": ["2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16"]}
TPU_TOPOLOGIES = {
    **{f"ct5lp-hightpu-{size}": shapes for size, shapes in _SLICES.items()},
    **{f"ct6e-standard-{size}": shapes for size, shapes in _SLICES.items()},
    "tpu7x-standard-4t": ["2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8", "8x8x16"],
}


def is_tpu(machine):
    return machine.get("machineType") in ("cloud-tpu", *TPU_TOPOLOGIES)


def is_tpu_pod(machine):
    """Tells whether the slice spans several VMs."""
    if machine["machineType"] == "cloud-tpu":
        return machine["acceleratorCount"] > 8
    return machine["machineType"].endswith("-4t") and machine["tpuTopology"] not in ("2x2", "2x2x1")


def machine_problem(machine):
    """Returns one sentence on what is wrong with a machine spec, or None."""
    name, topology = machine["machineType"], machine.get("tpuTopology")
    kind, count = machine.get("acceleratorType"), machine.get("acceleratorCount", 0)
    allowed = _accelerators(name)
    if allowed is None:
        return f'Machine type "{name}" is not supported.'
    if bool(kind) != bool(count):
        return "Both accelerator_type and accelerator_count should be specified or none."
    if topology not in TPU_TOPOLOGIES.get(name, [None]):
        return f'TPU topology "{topology or ""}" is not supported for machine type "{name}".'
    if not kind:
        needs_one = name in BUILT_IN_GPUS or name == "cloud-tpu"
        return f'Machine type "{name}" requires an accelerator.' if needs_one else None
    if kind not in allowed:
        return f'Accelerator "{kind}" is not supported for machine type "{name}".'
    if count not in allowed[kind]:
        return f'Accelerator count {count} of "{kind}" is not supported for machine type "{name}".'
    return None


def _accelerators(name):
    if name in BUILT_IN_GPUS:
        kind, count = BUILT_IN_GPUS[name]
        return {kind: (count,)}
    if name == "cloud-tpu":
        return {"TPU_V2": (8, *range(32, 513, 32)), "TPU_V3": (8, *range(32, 2049, 32))}
    if N1.fullmatch(name):
        small, v100, p100 = N1_GPUS[max(8, int(name.rpartition("-")[2]))]
        counts = {"T4": small, "P4": small, "V100": v100, "P100": (4,) if name == "n1-highcpu-64" else p100}
        return {f"NVIDIA_TESLA_{gpu}": each for gpu, each in counts.items() if each}
    return {} if name in TPU_TOPOLOGIES or CPU_ONLY.fullmatch(name) else None
