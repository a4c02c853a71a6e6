import pytest

from tests.support import jobs
from tests.support.jobs import *


@pytest.mark.parametrize(
    "h,fl",
    [
        ("on_ray", {"nodes": 2}),
        ("on_ray", {}),
        ("on_ray", {"framework": "ray"}),
        ("on_dask", {"nodes": 2}),
        ("on_dask", {"framework": "dask"}),
        (None, {"backend": "ray"}),
        (None, {"backend": "dask"}),
        ("vertex", {"nodes": 2}),
    ],
)
def test_it(request, project, h, fl, monkeypatch):
    monkeypatch.setattr(jobs, "PATIENCE", 40)
    flags = {**(request.getfixturevalue(h).flags if h else {}), **fl}
    gate = Gate(project)
    mark = project.parent / "mark"
    job = submit(
        f"""
        def hold():
            {gate.code}
        print('up')
        if not os.path.exists({str(mark)!r}):
            hold()
            if dtrain.is_primary():
                open({str(mark)!r},'w').close()
                os.kill(os.getppid(), 9)
            time.sleep(600)
        """,
        retries=1,
        **flags,
    )
    until(lambda: job.logs().count("up") >= fl.get("nodes", 1))
    out = command("stacks", job.id, check=False)
    print(out.stdout, out.stderr)
    gate.open()
    job.wait(60)
    print(job.logs())
    assert "hold" in out.stdout
    job.delete()
