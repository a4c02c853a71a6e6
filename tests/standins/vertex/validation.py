"""The documented rules for a CustomJob. The SDK checks almost none of them."""

import re

from .machines import is_tpu, is_tpu_pod, machine_problem
from .protocol import PROJECT_NUMBER, REGION, ApiError, detail, seconds

REGISTRY = r"(?:us|europe|asia)-docker\.pkg\.dev"
REDUCER = re.compile(rf"{REGISTRY}/vertex-ai-restricted/training/reductionserver:latest")
PREBUILT = re.compile(rf"{REGISTRY}/vertex-ai/training/([a-z-]+)\.(\d+)-(\d+)(\.\w+)?:latest")
NEWEST_PREBUILT = {
    **dict.fromkeys(["pytorch-gpu", "pytorch-xla"], ((2, 4), ".py310")),
    "pytorch-tpu": ((2, 2), ".cp310"),
    **dict.fromkeys(["tf-cpu", "tf-gpu"], ((2, 17), ".py310")),
    "tf-tpu": ((2, 15), ".cp310"),
    **dict.fromkeys(["sklearn-cpu", "sklearn-gpu"], ((1, 6), None)),
    **dict.fromkeys(["xgboost-cpu", "xgboost-gpu"], ((2, 1), None)),
    **dict.fromkeys(["ray-cpu", "ray-gpu"], ((2, 47), ".py311")),
}
IMAGE = re.compile(r"[a-z0-9][a-z0-9._-]*(:\d+)?(/[a-z0-9._-]+)*(:\w[\w.-]*)?(@sha256:[0-9a-f]{64})?")
GCS_URI = re.compile(r"gs://[a-z0-9][a-z0-9._-]+[a-z0-9](/.*)?")
FORMATS = {
    "serviceAccount": ("service_account", r"[^@\s]+@[^@\s]+\.gserviceaccount\.com"),
    "network": ("network", r"projects/\d+/global/networks/[a-z][a-z0-9-]*"),  # by number, never by id
    "tensorboard": ("tensorboard", rf"projects/[^/]+/locations/{REGION}/tensorboards/[^/]+"),
}
KEY_NAME = re.compile(rf"projects/[^/]+/locations/{REGION}/keyRings/[^/]+/cryptoKeys/[^/]+")
FLEX_START_GPUS = re.compile(r"NVIDIA_(L4|TESLA_A100|A100_80GB|H100_.*|H200_.*|B200)")
WEEK = 7 * 24 * 3600
REQUIRED = "Required field is not set."


def check_job(job, exists):
    """Checks a job against the rules. `exists` tells whether a gs:// URI names an object."""
    spec = job.get("jobSpec", {})
    pools = spec.get("workerPoolSpecs", [])
    refuse([*naming_problems(job), *_spec_problems(spec), *_layout_problems(pools)])
    for index, pool in enumerate(pools):
        if pool:
            refuse(_pool_problems(pool, f"job_spec.worker_pool_specs[{index}]", exists))
            if sentence := machine_problem(pool["machineSpec"]):
                raise ApiError("INVALID_ARGUMENT", sentence)
    refuse(_scheduling_problems(spec.get("scheduling", {}), [pool["machineSpec"] for pool in pools if pool]))


def check_bucket(spec, buckets):
    output = spec.get("baseOutputDirectory", {}).get("outputUriPrefix", "")
    bucket = buckets.get(output.removeprefix("gs://").partition("/")[0])
    if bucket and (location := bucket["location"].lower()) != REGION:
        raise ApiError(
            "FAILED_PRECONDITION",
            f"The Cloud Storage bucket of `{output}` is in location `{location}`. "
            f"It must be in the same regional location as the service location `{REGION}`.",
        )


def refuse(problems):
    if problems := list(problems):
        listed = "".join(f"{n}.Field: {at}; Message: {why}\t" for n, (at, why) in enumerate(problems, 1))
        violations = [{"field": at, "description": why} for at, why in problems]
        raise ApiError(
            "INVALID_ARGUMENT",
            f"List of found errors:\t{listed}",
            detail("BadRequest", fieldViolations=violations),
        )


def is_reducer(pool):
    return bool(REDUCER.fullmatch(pool.get("containerSpec", {}).get("imageUri", "")))


def naming_problems(resource):
    """Checks the rules for names and labels that jobs and models share."""
    if not resource.get("displayName"):
        yield "display_name", REQUIRED
    elif len(resource["displayName"]) > 128:
        yield "display_name", "The display name can be up to 128 characters long."
    labels = resource.get("labels", {})
    if len(labels) > 64:
        yield "labels", "There can be no more than 64 labels."
    for key, value in labels.items():
        if not (key[:1].isalpha() and _fits_label(key) and _fits_label(value)):
            rule = "at most 63 lowercase letters, digits, underscores and dashes; keys start with a letter"
            yield "labels", f'Label "{key}": "{value}" is invalid: keys and values are {rule}.'
    key_name = resource.get("encryptionSpec", {}).get("kmsKeyName", "")
    if "encryptionSpec" in resource and not KEY_NAME.fullmatch(key_name):
        yield "encryption_spec.kms_key_name", f"Must name a key in the resource's region, {REGION}."


def _fits_label(text):
    return re.fullmatch(r"[\w-]{0,63}", text) and text == text.lower()


def _spec_problems(spec):
    for key, (name, pattern) in FORMATS.items():
        if key in spec and not re.fullmatch(pattern, spec[key]):
            yield f"job_spec.{name}", f'"{spec[key]}" is not in the expected format {pattern}.'
    gpus = {pool.get("machineSpec", {}).get("acceleratorType") for pool in spec.get("workerPoolSpecs", [])}
    if "network" in spec and gpus & {"NVIDIA_H100_MEGA_80GB", "NVIDIA_H200_141GB", "NVIDIA_B200"}:
        yield "job_spec.network", "VPC peering is not supported with this accelerator."
    output = spec.get("baseOutputDirectory")
    if output is not None and not GCS_URI.fullmatch(output.get("outputUriPrefix", "")):
        yield "job_spec.base_output_directory.output_uri_prefix", "Must be a Cloud Storage URI."
    if "tensorboard" in spec and not (output and "serviceAccount" in spec):
        yield "job_spec.tensorboard", "A TensorBoard needs service_account and base_output_directory."


def _layout_problems(pools):
    at = "job_spec.worker_pool_specs"
    if not pools or not pools[0]:
        yield f"{at}[0]", REQUIRED
    elif pools[0].get("replicaCount") != "1":
        yield f"{at}[0].replica_count", "Replica count for the first worker pool must be 1."
    if len(pools) > 4:
        yield at, "At most 4 worker pools are supported."
    if any(is_tpu(pool.get("machineSpec", {})) for pool in pools) and any(pools[1:]):
        yield at, "A TPU job has one worker pool with one replica."
    for index, pool in enumerate(pools):
        if is_reducer(pool) and index != 2:
            yield f"{at}[{index}]", "Reduction Server must be in the third worker pool."
        if is_reducer(pool) and "acceleratorType" in pool.get("machineSpec", {}):
            yield f"{at}[{index}].machine_spec", "Reduction Server does not use accelerators."


def _pool_problems(pool, at, exists):
    machine, disk = pool.get("machineSpec", {}), pool.get("diskSpec", {})
    name = machine.get("machineType", "")
    if not name:
        yield f"{at}.machine_spec.machine_type", REQUIRED
    reservation = machine.get("reservationAffinity", {}).get("reservationAffinityType", "NO_RESERVATION")
    if name.startswith("a4x-") and reservation == "NO_RESERVATION":
        yield f"{at}.machine_spec.reservation_affinity", f'Machine type "{name}" requires a reservation.'
    if int(pool.get("replicaCount", 0)) < 1:
        yield f"{at}.replica_count", "Replica count must be at least 1; leave an unused pool empty."
    if not 100 <= disk.get("bootDiskSizeGb", 100) <= 64000:
        yield f"{at}.disk_spec.boot_disk_size_gb", "Boot disk size must be between 100 and 64000 GB."
    usual = "hyperdisk-balanced" if name.startswith(("a3-ultragpu", "a4-")) else "pd-ssd"
    disk_types = ["hyperdisk-balanced"]
    if not name.startswith(("a3-ultragpu", "a4-", "a4x-", "g4-", "n4-")):
        disk_types += ["pd-ssd", "pd-standard"]
    if disk.get("bootDiskType", usual) not in disk_types:
        yield f"{at}.disk_spec.boot_disk_type", f'Not supported for machine type "{name}".'
    # The schema's oneof has already refused a pool with both.
    if "containerSpec" in pool:
        if not IMAGE.fullmatch(pool["containerSpec"].get("imageUri", "")):
            yield f"{at}.container_spec.image_uri", "Must be a valid container image URI."
        yield from _variable_problems(pool["containerSpec"], f"{at}.container_spec")
    elif "pythonPackageSpec" in pool:
        yield from _package_problems(pool["pythonPackageSpec"], f"{at}.python_package_spec", exists)
        yield from _variable_problems(pool["pythonPackageSpec"], f"{at}.python_package_spec")
    else:
        yield at, "Exactly one of container_spec and python_package_spec must be set."


def _package_problems(package, at, exists):
    image, uris = package.get("executorImageUri", ""), package.get("packageUris", [])
    if not _is_prebuilt(image):
        yield f"{at}.executor_image_uri", f'The image "{image}" is not supported. Use a prebuilt image.'
    if not package.get("pythonModule"):
        yield f"{at}.python_module", REQUIRED
    if not 1 <= len(uris) <= 100:
        yield f"{at}.package_uris", "Between 1 and 100 package URIs are required."
    for uri in uris:
        if not (GCS_URI.fullmatch(uri) and uri.endswith((".tar.gz", ".whl"))):
            yield f"{at}.package_uris", f'"{uri}" is not a .tar.gz or .whl file in Cloud Storage.'
        elif not exists(uri):
            account = f"service-{PROJECT_NUMBER}@gcp-sa-aiplatform-cc.iam.gserviceaccount.com"
            yield f"{at}.package_uris", f'"{uri}" cannot be read by {account}.'


def _is_prebuilt(image):
    match = PREBUILT.fullmatch(image)
    if not match or match[1] not in NEWEST_PREBUILT:
        return False
    version, (newest, python) = (int(match[2]), int(match[3])), NEWEST_PREBUILT[match[1]]
    return version < newest or (version == newest and match[4] == python)


def _variable_problems(task, at):
    variables = task.get("env", [])
    if len(variables) > 100:
        yield f"{at}.env", "At most 100 environment variables are allowed."
    for index, variable in enumerate(variables):
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable.get("name", "")):
            yield f"{at}.env[{index}].name", "Must be a valid C identifier."
        if not variable.get("value"):
            yield f"{at}.env[{index}].value", REQUIRED


def _scheduling_problems(scheduling, machines):
    at, strategy = "job_spec.scheduling", scheduling.get("strategy")
    timeout = seconds(scheduling.get("timeout", f"{WEEK}s"))
    if timeout <= 0:
        yield f"{at}.timeout", "The timeout must be positive."
    if strategy in ("ON_DEMAND", "LOW_COST"):
        yield f"{at}.strategy", f"{strategy} is deprecated."
    if strategy == "SPOT" and any(is_tpu(each) and is_tpu_pod(each) for each in machines):
        yield f"{at}.strategy", "Spot VMs are not supported for TPU pods."
    if strategy != "FLEX_START":
        if "maxWaitDuration" in scheduling:
            yield f"{at}.max_wait_duration", "Only supported with the FLEX_START strategy."
        return
    if timeout > WEEK:
        yield f"{at}.timeout", "FLEX_START jobs can run for at most 7 days."
    if not all(FLEX_START_GPUS.fullmatch(each.get("acceleratorType", "")) for each in machines):
        yield f"{at}.strategy", "FLEX_START requires L4, A100, H100, H200 or B200 GPUs."
    if any(each != machines[0] for each in machines):
        yield f"{at}.strategy", "FLEX_START requires the same machine configuration in all worker pools."
