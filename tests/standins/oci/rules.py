"""Refuses what Data Science refuses in a job and in its artifact."""

import io
import re
import tarfile
import zipfile

from .protocol import COMPARTMENT, LOG, LOG_GROUP, PROJECT, SUBNET, ApiError, check_ocid, invalid

# Name: cores, memory in GB, series. A flexible shape's are its largest.
SHAPES = {
    "VM.Standard2.1": (1, 15, "INTEL_SKYLAKE"),
    "VM.Standard2.4": (4, 60, "INTEL_SKYLAKE"),
    "VM.Standard2.8": (8, 120, "INTEL_SKYLAKE"),
    "VM.Standard3.Flex": (32, 512, "INTEL_ICELAKE"),
    "VM.Standard.E4.Flex": (64, 1024, "AMD_MILAN"),
    "VM.Standard.E5.Flex": (94, 1049, "AMD_GENOA"),
    "VM.GPU2.1": (12, 72, "NVIDIA_GPU"),
    "VM.GPU3.1": (6, 90, "NVIDIA_GPU"),
    "VM.GPU.A10.1": (15, 240, "NVIDIA_GPU"),
    "VM.GPU.A10.2": (30, 480, "NVIDIA_GPU"),
    "BM.GPU.A10.4": (64, 1024, "NVIDIA_GPU"),
    "BM.GPU.L40S-NC.4": (112, 1024, "NVIDIA_GPU"),
    "BM.GPU4.8": (64, 2048, "NVIDIA_GPU"),
}
_OF_A_GROUP = (
    "jobConfigurationDetails jobInfrastructureConfigurationDetails jobEnvironmentConfigurationDetails"
)


def fields(details, required, optional=""):
    details = {name: value for name, value in (details or {}).items() if value is not None}
    if missing := set(required.split()) - set(details):
        raise ApiError(400, "MissingParameter", f"{min(missing)} must not be null")
    if unknown := set(details) - {*required.split(), *optional.split()}:
        raise invalid(f"Unrecognized field {min(unknown)}")
    return details


def groups_of(job):
    """Returns the job's node groups. A job in the form for one machine counts as one group."""
    nodes = job.get("jobNodeConfigurationDetails")
    return nodes["jobNodeGroupConfigurationDetailsList"] if nodes else [{**job, "name": "default"}]


def check_resource(body, required="", optional=""):
    fields(body, f"projectId compartmentId {required}", f"displayName freeformTags definedTags {optional}")
    check_ocid(body["compartmentId"], "compartmentId", COMPARTMENT)
    check_ocid(body["projectId"], "projectId", PROJECT)
    if not 1 <= len(body.get("displayName", "unnamed")) <= 255:
        raise invalid("displayName size must be between 1 and 255")
    tags = body.get("freeformTags", {})
    if len(tags) > 10 or any(not re.fullmatch(r"[^.\s]{1,100}", key) or len(tags[key]) > 256 for key in tags):
        raise invalid("Invalid tags")


def check_job(job, objects):
    parts = "jobNodeConfigurationDetails jobLogConfigurationDetails jobStorageMountConfigurationDetailsList"
    check_resource(job, optional=f"description {parts} {_OF_A_GROUP}")
    if nodes := job.get("jobNodeConfigurationDetails"):
        if set(_OF_A_GROUP.split()) & set(job):
            raise invalid("A job with node groups takes its configuration from them")
        _check_nodes(nodes)
    for group in groups_of(job):
        _check_machine(group.get("jobInfrastructureConfigurationDetails"), in_group=bool(nodes))
        _check_program(group)
    logging = job.get("jobLogConfigurationDetails") or {}
    if fields(logging, "", "enableLogging enableAutoLogCreation logGroupId logId").get("enableLogging"):
        check_ocid(logging.get("logGroupId"), "logGroupId", LOG_GROUP)
        if not logging.get("enableAutoLogCreation"):
            check_ocid(logging.get("logId"), "logId", LOG)
        elif logging.get("logId"):
            raise invalid("logId can't be given with enableAutoLogCreation")
    _check_mounts(job.get("jobStorageMountConfigurationDetailsList") or [], objects)


def _check_nodes(nodes):
    required = "jobNodeType jobNodeGroupConfigurationDetailsList"
    fields(nodes, required, "startupOrder maximumRuntimeInMinutes jobNetworkConfiguration")
    _check_runtime(nodes)
    if nodes["jobNodeType"] != "MULTI_NODE" or nodes.get("startupOrder") not in (
        None,
        "IN_ORDER",
        "IN_PARALLEL",
    ):
        raise invalid("Invalid jobNodeType or startupOrder")
    network = fields(nodes.get("jobNetworkConfiguration"), "jobNetworkType", "subnetId")
    if network != {"jobNetworkType": "DEFAULT_NETWORK"}:
        check_ocid(network.get("subnetId"), "subnetId", SUBNET)
    groups = nodes["jobNodeGroupConfigurationDetailsList"]
    for group in groups:
        fields(group, "name", f"replicas minimumSuccessReplicas {_OF_A_GROUP}")
        if not 1 <= group.get("minimumSuccessReplicas", 1) <= group.get("replicas", 1):
            raise invalid("minimumSuccessReplicas must be between 1 and replicas")
    if not groups or len({group["name"] for group in groups}) < len(groups):
        raise invalid("Node groups need distinct names")


def _check_runtime(details):
    if not 5 <= details.get("maximumRuntimeInMinutes", 5) <= 43200:
        raise invalid("maximumRuntimeInMinutes must be between 5 and 43200")


def _check_machine(machine, in_group):
    required = "jobInfrastructureType shapeName blockStorageSizeInGBs"
    machine = fields(machine, required, "jobShapeConfigDetails" + ("" if in_group else " subnetId"))
    kind, shape = machine["jobInfrastructureType"], machine["shapeName"]
    if kind not in (["MULTI_NODE"] if in_group else ["STANDALONE", "ME_STANDALONE"]):
        raise invalid(f"Invalid jobInfrastructureType {kind}")
    if kind == "STANDALONE":
        check_ocid(machine.get("subnetId"), "subnetId", SUBNET)
    if shape not in SHAPES:
        raise invalid(f"Invalid shape: {shape}")
    if not 50 <= machine["blockStorageSizeInGBs"] <= 10240:
        raise invalid("blockStorageSizeInGBs must be between 50 and 10240")
    if shape.endswith(".Flex"):
        size = fields(machine.get("jobShapeConfigDetails"), "ocpus memoryInGBs", "cpuBaseline")
        cores, memory = size["ocpus"], size["memoryInGBs"]
        if not (1 <= cores <= SHAPES[shape][0] and cores <= memory <= min(64 * cores, SHAPES[shape][1])):
            raise invalid(f"Invalid ocpus or memoryInGBs for {shape}")
    elif machine.get("jobShapeConfigDetails"):
        raise invalid("jobShapeConfigDetails is only for flexible shapes")


def _check_program(group):
    optional = "environmentVariables commandLineArguments maximumRuntimeInMinutes"
    program = fields(group.get("jobConfigurationDetails"), "jobType", optional)
    _check_runtime(program)
    variables = program.get("environmentVariables", {})
    if sum(len(name) + len(value) for name, value in variables.items()) > 20_000:
        raise invalid("environmentVariables may have 20000 characters in all")
    if len(program.get("commandLineArguments", "")) > 4000:
        raise invalid("commandLineArguments size must be between 0 and 4000")
    if container := group.get("jobEnvironmentConfigurationDetails"):
        fields(container, "jobEnvironmentType image", "cmd entrypoint imageDigest imageSignatureId")


def _check_mounts(mounts, objects):
    if len(mounts) > 5:
        raise invalid("A job may have 5 storage mounts")
    for mount in mounts:
        fields(mount, "storageType destinationDirectoryName namespace bucket", "destinationPath prefix")
        if not re.fullmatch(r"[\w-]+", mount["destinationDirectoryName"], re.ASCII):
            raise invalid("Invalid destinationDirectoryName")
        try:
            objects.folder_of(mount["namespace"], mount["bucket"])
        except ApiError as error:
            raise invalid(error.message) from None
    if len({mount["destinationDirectoryName"] for mount in mounts}) < len(mounts):
        raise invalid("Storage mounts need distinct directory names")


def archive_stem(name):
    """Returns an archive's name without its suffix, and None for an artifact that is a single file."""
    return match[1] if (match := re.fullmatch(r"(.+?)\.(zip|tar\.gz|tgz|tar)", name)) else None


def check_artifact(name, data, limit):
    if len(data) > limit:
        raise ApiError(413, "RequestEntityTooLarge", f"The artifact is larger than {limit} bytes.")
    if (stem := archive_stem(name)) is None:
        if not name.endswith((".py", ".sh")):
            raise invalid("The artifact must be a script or an archive")
        return
    try:
        if name.endswith(".zip"):
            members = zipfile.ZipFile(io.BytesIO(data)).namelist()
        else:
            with tarfile.open(fileobj=io.BytesIO(data)) as archive:
                members = [each.name + "/" * each.isdir() for each in archive]
    except (zipfile.BadZipFile, tarfile.TarError):
        raise invalid("The artifact is not a valid archive") from None
    if not members or not all(member.startswith(f"{stem}/") for member in members):
        raise invalid("An archive must keep everything under one folder, and be named after it")
