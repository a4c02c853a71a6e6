"""The routes of Azure Resource Manager and of the run history, for one workspace."""

import re
from urllib.parse import urlencode

from .computes import SIZES, Computes
from .datastores import Datastores
from .jobs import Jobs
from .protocol import Fault, Reply, require

PROVIDER = "Microsoft.MachineLearningServices"
PAGE = 3  # so that tests meet a second page
_SCOPE = re.compile(
    rf"(?:/history/v1\.0)?/subscriptions/([^/]+)(?:/resourceGroups/([^/]+))?"
    rf"(?:/providers/{PROVIDER}/workspaces/([^/]+))?(.*)",
    re.IGNORECASE,
)


class Workspace:
    def __init__(self, azure):
        self._azure, self.environments = azure, {}
        self.datastores, self.computes = Datastores(azure.blobs, azure.shares), Computes()
        self.jobs = Jobs(azure.root / "nodes", self.datastores, self.computes, self.environments)
        self._group = f"/subscriptions/{azure.subscription}/resourceGroups/{azure.group}"
        self.id = f"{self._group}/providers/{PROVIDER}/workspaces/{azure.workspace}"

    def answer(self, call, claims):
        azure, scope = self._azure, _SCOPE.fullmatch(call.path)
        require(scope, f"{call.path} is not in this stand-in.", "NotFound", 404)
        subscription, group, workspace, rest = scope.groups()
        versioned = "api-version" in call.query or call.path.startswith("/history")
        require(versioned, "The api-version query parameter is required.", "MissingApiVersionParameter")
        for what, given, known, code in [
            ("The subscription '{}'", subscription, azure.subscription, "SubscriptionNotFound"),
            ("Resource group '{}'", group, azure.group, "ResourceGroupNotFound"),
            (f"The Resource '{PROVIDER}/workspaces/{{}}'", workspace, azure.workspace, "ResourceNotFound"),
        ]:
            require((given or known).lower() == known, what.format(given) + " was not found.", code, 404)
        denied = f"The client does not have authorization to perform {call.method} over {call.path}."
        require(call.method == "GET" or claims["role"] != "Reader", denied, "AuthorizationFailed", 403)
        route = self._in_workspace if workspace else self._in_subscription
        reply = route(call, *filter(None, rest.split("/")))
        return reply if isinstance(reply, Reply) else Reply(body=reply or b"")

    def _in_subscription(self, call, *words):
        match call.method, *words:
            case "GET", "providers", "Microsoft.Storage", "storageAccounts":
                return {"value": [{"name": name, "id": self._account(name)} for name in self._azure.keys]}
            case "GET", "providers", _, "locations", _, "vmSizes":
                sizes = SIZES.items()
                return {
                    "value": [{"name": name, "vCPUs": cpus, "gpus": gpus} for name, (cpus, gpus, _) in sizes]
                }
        raise Fault(404, "NotFound", f"{call.method} {call.path} is not in this stand-in.")

    def _in_workspace(self, call, *words):
        jobs, computes, datastores = self.jobs, self.computes, self.datastores
        match call.method, *words:
            case ("GET",):
                return self._describe()
            case "GET", "jobs" | "computes" | "datastores" as kind:
                return self._list(call, kind)
            case "GET", "jobs" | "computes" | "datastores" as kind, name:
                return self._resource(kind, name)
            case "PUT", "jobs" | "datastores" as kind, name:
                getattr(self, kind).put(name, call.json["properties"])
                return Reply(201, self._resource(kind, name))
            case "POST", "jobs", name, "cancel":
                return jobs.cancel(name)
            case "DELETE", "jobs", name:
                return jobs.delete(name)
            case "GET", "runs", name, "details":
                return jobs.details(name)
            case "POST", "datastores", name, "listSecrets":
                return datastores.secrets(name, call.json)
            case "PUT", "environments", name, "versions", version:
                require(call.json["properties"].get("image"), "An environment needs an image.")
                self.environments[name, version] = call.json["properties"]
                return Reply(201, {**call.json, "name": version, "id": "/".join([self.id, *words])})
            case "PUT", "computes", name:
                computes.put(name, call.json)
                started = self._resource("computes", name)
                started["properties"]["provisioningState"] = "Creating"
                return Reply(201, started, self._operation())
            case "POST", "computes", name, "listNodes":
                return {"nodes": computes.nodes(name, jobs.runs.values())}
            case "DELETE", "computes", name:
                require("underlyingResourceAction" in call.query, "underlyingResourceAction is required.")
                for run in jobs.runs.values():
                    if run.cluster == name:
                        run.cancel()
                return Reply(202, headers=self._operation()) if computes.all.pop(name, None) else Reply(204)
            case "GET", "operations", _:
                return {"status": "Succeeded"}
        raise Fault(404, "NotFound", f"{call.method} {call.path} is not in this stand-in.")

    def _describe(self):
        azure = self._azure
        properties = {
            "discoveryUrl": f"{azure.endpoint}/discovery",
            "storageAccount": self._account(azure.account),
            "provisioningState": "Succeeded",
        }
        home = f"{self._group}/providers/Microsoft.ManagedIdentity/userAssignedIdentities"
        assigned = {f"{home}/{client}": {"clientId": client} for client in self.jobs.identities}
        identity = {"type": "SystemAssigned"}
        if assigned:
            identity = {"type": "SystemAssigned,UserAssigned", "userAssignedIdentities": assigned}
        known = {"id": self.id, "name": azure.workspace, "location": azure.region}
        return {**known, "identity": identity, "properties": properties}

    def _resource(self, kind, name):
        if kind == "computes":
            body = self.computes.get(name, self.jobs.runs.values())
        else:
            body = self.jobs.get(name) if kind == "jobs" else {"properties": self.datastores.get(name)}
        return {
            **body,
            "id": f"{self.id}/{kind}/{name}",
            "name": name,
            "type": f"{PROVIDER}/workspaces/{kind}",
        }

    def _list(self, call, kind):
        names = reversed(self.jobs.runs) if kind == "jobs" else getattr(self, kind).all
        found, query = [self._resource(kind, name) for name in names], call.query
        if query.get("isDefault") == "true":
            found = [each for each in found if each["properties"]["isDefault"]]
        if tag := query.get("tag"):
            found = [each for each in found if tag in (each["properties"].get("tags") or {})]
        end = int(query.get("$skip", 0)) + PAGE
        following = f"{self._azure.endpoint}{call.raw_path}?{urlencode({**query, '$skip': end})}"
        return {"value": found[end - PAGE : end], **({"nextLink": following} if found[end:] else {})}

    def _operation(self):
        url = f"{self._azure.endpoint}{self.id}/operations/last?api-version=2024-04-01"
        return {"Azure-AsyncOperation": url, "retry-after-ms": 50}

    def _account(self, name):
        return f"{self._group}/providers/Microsoft.Storage/storageAccounts/{name}"
