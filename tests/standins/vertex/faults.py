"""The ways in which a test can make the service misbehave."""

from dataclasses import dataclass, field

from .protocol import HTTP_CODES, PARENT, PROJECT, ApiError, RateLimit, error_info


@dataclass(slots=True)  # so that a misspelt fault is an error
class Faults:
    # Calls to Vertex AI and Logging. Storage, and what the replicas call, stay up.
    outage: int | None = None
    fail_next: list[int] = field(default_factory=list)
    api_disabled: bool = False
    list_lag: float = 0

    # Calls to Cloud Storage. The replicas' mount stays up.
    storage_outage: int | None = None

    # Creating a job.
    lose_create_replies: int = 0
    quota: bool = False
    permission_denied: bool = False

    # Running it.
    stay_queued: bool = False
    stockout: int = 0  # how many tries find no machines, of which one job has several
    no_internet: bool = False  # for the replicas
    start_error: bool = False
    stagger: float = 0.05
    hold_replicas: set[str] = field(default_factory=set)
    stop_grace: float = 5  # lowering this or the next also ends a wait that has begun
    error_delay: float = 0.3
    log_delay: float = 0.3

    # The documented limits, in calls a minute.
    log_quota: int = 60
    api_quota: int = 600
    create_quota: int = 60

    def check_call(self, service):
        if code := self.fail_next.pop(0) if self.fail_next else self.outage:
            raise _failure(code, service)
        if self.api_disabled and service.startswith("aiplatform"):
            link = f"https://console.developers.google.com/apis/api/{service}/overview?project={PROJECT}"
            raise ApiError(
                "PERMISSION_DENIED",
                f"Vertex AI API has not been used in project {PROJECT} before or it is disabled. "
                f"Enable it by visiting {link} then retry.",
                error_info("SERVICE_DISABLED", service, activationUrl=link),
            )

    def check_create(self, spec):
        if self.permission_denied and "serviceAccount" in spec:
            raise ApiError(
                "PERMISSION_DENIED",
                f"You do not have permission to act as service_account: {spec['serviceAccount']}. "
                "Permission 'iam.serviceAccounts.actAs' is required (or it may not exist).",
            )
        if self.permission_denied:
            permission = "aiplatform.customJobs.create"
            raise ApiError(
                "PERMISSION_DENIED",
                f"Permission '{permission}' denied on resource '//aiplatform.googleapis.com/{PARENT}' "
                "(or it may not exist).",
                error_info("IAM_PERMISSION_DENIED", "aiplatform.googleapis.com", permission=permission),
            )
        if self.quota:
            metrics = sorted({_metric(pool["machineSpec"]) for pool in spec["workerPoolSpecs"] if pool})
            raise ApiError(
                "RESOURCE_EXHAUSTED", f"The following quota metrics exceed quota limits: {','.join(metrics)}"
            )


def _metric(machine):
    kind = machine.get("acceleratorType", "").lower().replace("tesla_", "")
    resource = f"{kind}_gpus" if kind.startswith("nvidia") else kind or "cpus"
    return f"aiplatform.googleapis.com/custom_model_training_{resource}"


def _failure(code, service):
    if code == 429:
        return RateLimit(service, "Requests").error()
    status = next((name for name, each in HTTP_CODES.items() if each == code), "UNKNOWN")
    messages = {
        401: "Request had invalid authentication credentials. Expected OAuth 2 access token, login cookie "
        "or other valid authentication credential.",
        403: "The caller does not have permission",
        503: "The service is currently unavailable.",
    }
    return ApiError(status, messages.get(code, "Internal error encountered."), code=code)
