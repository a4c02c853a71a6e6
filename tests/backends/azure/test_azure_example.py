"""The ResNet example, with real Horovod on the stand-in's nodes."""

import json
import re
import shutil

import pytest

from tests.support.horovod import horovod_python
from tests.support.jobs import command, write
from tests.support.notebooks import EXAMPLES, papermill

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("azure"), pytest.mark.timeout(600)]


@pytest.mark.parametrize(("data", "nodes", "procs"), [("uploaded", 2, 1), ("synthetic", 1, 2)])
@pytest.mark.example
def test_from_cluster_up_to_cluster_down(on_azure, azure, azure_key, data, nodes, procs):
    azure.share("images")
    settings = (f"{key} = {json.dumps(value)}\n" for key, value in on_azure.flags.items())
    write("dtrain.toml", "[defaults]\n" + "".join(settings))
    shutil.copy(EXAMPLES / "08-azure-horovod.ipynb", "in.ipynb")
    shape = {"nodes": nodes, "procs": procs, "vm_size": "Standard_D4s_v3", "python": str(horovod_python())}
    parameters = {**shape, "data": data, "share": f"azfile://images@{azure.account}"}
    code, outputs = papermill("-y", json.dumps(parameters))
    assert code == 0, outputs[-1]
    printed = "".join(output.get("text", "") for output in outputs)
    assert re.search(rf"[1-9][\d,]* images a second on 2 ranks, with {data} data", printed)
    assert json.loads(command("cluster", "list", "--json").stdout) == []
