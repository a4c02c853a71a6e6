"""Precedence, and the files that people type."""

import os
from pathlib import Path
from unittest import mock

import pytest

from jupyter_dtrain import DTrainError, JobSpec, context
from jupyter_dtrain.client.backend_config import make_backend_config
from jupyter_dtrain.spec.layers import Layer
from jupyter_dtrain.submission.config import make_config
from tests.support.jobs import write

pytestmark = pytest.mark.usefixtures("project")

SAVINGS = {
    "plain": lambda text: text.encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "no last newline": lambda text: text.rstrip().encode(),
}


def config_of(config=None, namespace=None, **flags):
    with mock.patch.object(context, "ipython_config", return_value=config or {}):
        return make_config(Layer(flags), (), namespace or {}, [])


def resolved(config=None, **flags):
    problems = []
    with mock.patch.object(context, "ipython_config", return_value=config or {}):
        spec = make_backend_config(Layer(flags), {}, problems).spec
    assert not problems
    return spec


def refusal(**flags):
    with pytest.raises(DTrainError) as raised:
        config_of(**flags)
    return str(raised.value)


def test_each_source_outranks_the_next(project):
    write(Path(os.environ["JUPYTER_CONFIG_DIR"], "dtrain.toml"), "[defaults]\nnodes = 6")
    assert config_of().spec.nodes == 6
    write(project.parent / "dtrain.toml", "[defaults]\nnodes = 5\n[profiles.big]\nnodes = 3")
    given = {}
    for nodes, stronger in [
        (5, {}),
        (4, {"config": {"nodes": 4}}),
        (3, {"profile": "big"}),
        (2, {"spec": "mine", "namespace": {"mine": JobSpec(nodes=2)}}),
        (1, {"nodes": 1}),
    ]:
        given |= stronger
        assert config_of(**given).spec.nodes == nodes


def test_variables_add_up_and_paths_are_relative_to_their_file(project):
    write(project.parent / "shared.env", "C=file")
    write(project.parent / "dtrain.toml", '[defaults]\nenv = {A = 1, B = 1}\nenv-file = "shared.env"')
    assert config_of(env="B=2").variables.env == {"A": "1", "B": "2", "C": "file"}


def test_a_spec_may_be_a_file():
    write("big.toml", 'procs = 2\n[[pool]]\nrole = "worker"\nreplicas = 3')
    assert [(pool.role, pool.replicas, pool.procs) for pool in config_of(spec="big.toml").pools] == [
        ("primary", 1, 2),
        ("worker", 3, 2),
    ]


def test_detach_overrides_a_default_of_wait():
    write("dtrain.toml", "[defaults]\nwait = true")
    assert config_of().control.waits(by_default=False)
    assert not config_of(detach=True).control.waits(by_default=True)


@pytest.mark.parametrize("saving", SAVINGS)
def test_toml_as_people_save_it(saving):
    Path("dtrain.toml").write_bytes(
        SAVINGS[saving]('[defaults]  # all jobs\nname = "é"\ntimeout = "1h30m"\n')
    )
    assert (config_of().spec.name, config_of().spec.timeout) == ("é", 5400)


@pytest.mark.parametrize("saving", SAVINGS)
def test_env_files_as_people_save_them(saving):
    text = 'A=1\n# note\n\nexport B=\'two words\'\nC = "x # y"  # note\nD=\nE=$A=é\nF="a\nb"\n'
    Path(".env").write_bytes(SAVINGS[saving](text))
    expected = {"A": "1", "B": "two words", "C": "x # y", "D": "", "E": "$A=é", "F": "a\nb"}
    assert config_of(env_file=".env").variables.env == expected


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[defaults]\n\ntimeout = 2h", "dtrain.toml, line 3"),
        ("[defaults]\nnodse = 2", "[defaults]: nodse is unknown. Did you mean nodes?"),
        ("[defaults]\nnodes = 'many'", "[defaults]: nodes many: expected a whole number"),
        ("nodes = 2", "Put it under [defaults]"),
        ("[profile.big]", "Did you mean [profiles]?"),
        ("x = " + "[" * 100_000, "nested too deeply"),
        ("#" * 2_000_000, "too large"),
    ],
    ids=range(7),
)
def test_a_broken_toml_is_refused_with_its_place(text, said):
    write("dtrain.toml", text)
    assert said in refusal()


def test_a_broken_env_file_is_refused_by_line_without_showing_it():
    write(".env", "A=1\n\nhunter2 and more\n")
    assert ".env, line 3" in refusal(env_file=".env")
    assert "hunter2" not in refusal(env_file=".env")


def test_an_unknown_profile_gets_a_suggestion():
    write("dtrain.toml", "[profiles.large]")
    assert "Did you mean large?" in refusal(profile="larg")


@pytest.mark.parametrize("source", ["profile", "spec", "config", "defaults"])
@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ({}, "primary 1 A100:4, worker 3 A100:4"),
        ({"nodes": 2, "accelerator": "T4:1"}, "primary 1 T4:1, worker 1 T4:1"),
        ({"nodes": 1}, "primary 1 A100:4"),
        ({"accelerator": "none"}, "primary 1 none, worker 3 none"),
        ({"nodes": 2, "pool": "worker:accelerator=T4:2"}, "primary 1 A100:4, worker 1 T4:2"),
        ({"accelerator": "T4:1", "pool": "primary:accelerator=none"}, "primary 1 none, worker 3 T4:1"),
    ],
)
def test_shape_flags_outrank_the_pools_of_weaker_settings(source, flags, shape):
    pools = ["primary:accelerator=A100:4", "worker:replicas=3,accelerator=A100:4"]
    write("dtrain.toml", f"[{'defaults' if source == 'defaults' else 'profiles.big'}]\npool = {pools}")
    weaker = {"profile": "big", "spec": JobSpec(pools=pools), "config": {"pool": pools}}.get(source)
    spec = resolved(**flags, **({source: weaker} if weaker else {}))
    assert ", ".join(f"{p.role} {p.replicas} {p.accelerator}" for p in spec.resolved_pools()) == shape


def test_a_stronger_flag_outranks_a_weaker_one_that_says_the_same_thing_another_way():
    write("Dockerfile", "FROM ubuntu")
    write("run.env", "A=file")
    spec = resolved(
        config={
            "env": {"A": 1, "B": 1},
            "secret": ["T=vault/t", "U=vault/u"],
            "data": "sets=gs://old/sets",
            "pip": ["Foo_bar[gpu]==1", "numpy<2", "rich==1"],
            "dockerfile": "Dockerfile",
            "pool": ["worker:replicas=0", "evaluator:image=old"],
        },
        env_file="run.env",
        env="T=typed",
        mount="sets=gs://new/sets",
        pip=["foo-bar==2", "numpy>=1.20", "rich>2"],
        image="new",
        pool="worker:procs=2",
    )
    assert (spec.env, spec.secret) == ({"B": "1", "T": "typed"}, {"T": "", "U": "vault/u"})
    assert (spec.data, spec.dockerfile) == ({}, None)
    assert spec.pip == ("Foo_bar[gpu]", "numpy<2", "foo-bar==2", "numpy>=1.20", "rich>2")
    assert [pool.image for pool in spec.resolved_pools()] == ["new"] * 3


@pytest.mark.parametrize(
    ("profile", "flags", "said"),
    [
        ('pool = "evaluator:accelerator=A100:8"', {"accelerator": "T4"}, "--pool evaluator:accelerator=T4:1"),
        ('exclude = "*.csv"', {"include": "sets/train.csv"}, "excludes *.csv"),
        ('spec = "big.toml"', {}, "`spec` has no effect there"),
    ],
)
def test_what_precedence_can_not_settle_is_refused(profile, flags, said):
    write("dtrain.toml", f"[profiles.big]\n{profile}")
    assert said in refusal(profile="big", **flags)
