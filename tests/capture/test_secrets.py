"""Secrets that no flag names are known by their shape, wherever they are, and ordinary values are not."""

import argparse
import dataclasses
import hashlib
import json
import random
import string
import uuid

import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain.capture.secret_search import in_text, in_value
from tests.support.jobs import submit

_random = random.Random(0)


def noise(length, letters=string.ascii_letters + string.digits):
    return "".join(_random.choices(letters, k=length))


TOKEN, HEX = "hf_" + noise(34), noise(40, "0123456789abcdef")
SHAPES = {
    "hub": TOKEN,
    "project key": "sk-proj-" + noise(48),
    "github": "ghp_" + noise(36),
    "slack": f"xoxb-1234567890-1234567890123-{noise(24)}",
    "jwt": f"eyJ{noise(20)}.eyJ{noise(40)}.{noise(43)}",
    "header": "Bearer 7" + noise(30),
    "slack hook": f"https://hooks.slack.com/services/T0001/B0002/{noise(24)}",
    "discord hook": f"https://discord.com/api/webhooks/123456789012345678/{noise(60)}",
    "s3": f"https://b.s3.amazonaws.com/d.csv?X-Amz-Expires=60&X-Amz-Signature={HEX}",
    "azure": f"https://a.blob.core.windows.net/c/d.csv?sv=2024-01-01&sig={noise(43)}%3D",
    "index": "https://ci:s3cr3t-9@pypi.corp.test/simple",
    "libpq": "host=db user=me password=Tr0ub4dor&3",
    "odbc": "Driver={ODBC Driver 18};Server=db;Uid=me;Pwd=Tr0ub4dor&3;",
    "sentry": f"https://{HEX}@o1.ingest.sentry.io/2",
    "key": f"-----BEGIN PRIVATE KEY-----\n{noise(64)}\n-----END PRIVATE KEY-----",
}
ORDINARY = {
    "pad_token": "<|reserved_special_token_250|>",
    "eos_token": "reserved_special_token_0",
    "token": "antidisestablishmentarianism",
    "tokenizer": "meta-llama/Llama-3.1-8B-Instruct",
    "token_file": "tokens/train-00001-of-00042.bin",
    "commit": HEX,
    "cache_key": hashlib.sha256(b"").hexdigest(),
    "key": "runs/2024-01-01/ResNet50v2/checkpoint-1000",
    "run_key": str(uuid.UUID(int=_random.getrandbits(128))),
    "sort_key": "val_accuracy_top5_ema",
    "sheet_id": noise(44),
    "model": "sk-learn-logistic-regression-v2",
    "function": "hf_hub_download_with_progress",
    "hf_token": "hf_" + "x" * 34,
    "api_key": "YOUR_API_KEY_HERE_1234",
    "password": "${oc.env:DB_PASSWORD1}",
    "database": "postgresql://postgres:postgres@localhost/db",
    "template": "postgresql://{user}:{password}@host/db",
    "data": "abfss://container0123456789abc@account.dfs.core.windows.net/x",
    "manual": "https://docs.test/hooks/getting-started?key=introduction",
    "num_pass": "pass@1",
    "first_pass": "conv2d_block",
    "peptide": "AKIAKLMNPQRSTVWYACDE",
    "dsn": "host=db user=me password={password1}",
}


@dataclasses.dataclass
class Settings:
    __slots__ = ("hub",)
    hub: object


@pytest.mark.parametrize("secret", SHAPES.values(), ids=SHAPES)
def test_a_secret_is_known_by_its_shape_under_any_name(secret):
    assert [found.place for found in in_value("x", Settings({"a": [1, secret]}))] == ["x.hub['a'][1]"]
    assert in_text(f"lr = 1\nx = {secret!r}", is_python=True).place == "2"


@pytest.mark.parametrize(
    ("label", "secret"),
    [("wandb_api_key", HEX), ("authToken", HEX), ("db_password", "hunter2!"), ("key", noise(32))],
)
def test_a_secret_without_a_shape_is_known_by_its_name_in_any_container(label, secret):
    flag = "--" + label.replace("_", "-")
    holders = [
        {"a": {label: secret}},
        argparse.Namespace(**{label: secret}),
        ["train.py", *["--n", "1"] * 20, flag, secret],
        [f"{flag}={secret}"],
    ]
    assert all(any(in_value("x", holder)) for holder in holders) and any(in_value(label, secret))
    texts = [
        f"a:\r\n  {label}: {secret}  # mine\r\n",
        f"{label}: >-\n  {secret}",
        json.dumps({label: secret}),
        f"[a]\n{label} = '{secret}'",
        f"--n 1 {flag} {secret}",
        f"hub.{label}={secret}",
    ]
    assert [in_text(text).value for text in texts] == [secret] * len(texts)
    code = [
        f"f({label}='{secret}')",
        f"{label}: str = '{secret}'",
        f"add_argument('{flag}', default='{secret}')",
    ]
    assert all(in_text(text, is_python=True) for text in code)


def test_a_hexadecimal_key_is_known_by_what_surrounds_it(notebook):
    lines = [
        f"%env WANDB_API_KEY={HEX}",
        f"%env WANDB_API_KEY {HEX}",
        f"!WANDB_API_KEY={HEX} ./train",
        f"!wandb login --relogin {HEX}",
        f"import json as wandb; wandb.login(key={HEX!r})",
    ]
    assert all("holds an access token" in notebook.refusal(line) for line in lines)
    assert in_text(f"wandb:\n  project: a\n  key: {HEX}\n").place == "3"
    assert [each.place for each in in_value("x", {"wandb": {"key": HEX}, "cache": {"key": HEX}})] == [
        "x['wandb']['key']"
    ]
    ordinary = f"%env COMMIT={HEX}\nconnect(user=me, password=passwords1)\nlogin(); load(revision={HEX!r})"
    assert not in_text(ordinary, is_python=True)


def test_ordinary_values_are_not_taken_for_secrets():
    assert not list(in_value("x", ORDINARY))
    assert not in_text('"""As in postgresql://scott:tiger@localhost/test."""', is_python=True)
    assert not in_text(json.dumps(ORDINARY, indent=1))
    assert not in_text("".join(f"{name}: {value}\n" for name, value in ORDINARY.items()))
    assert not in_text("token = tokenizer2.convert_ids_to_tokens\npassword = args.password1", is_python=True)


def test_a_dataset_may_hold_any_text_but_a_list_of_settings_no_token():
    rows = [{"text": f"My key is {TOKEN}", "url": SHAPES["s3"], "password": "abc123", "key": noise(20)}] * 30
    assert not list(in_value("rows", rows))
    assert not list(in_value("vocabulary", {TOKEN: 0, "token": 1, "password": 2}))
    assert any(in_value("trials", [{"lr": lr, "api_key": HEX} for lr in range(500)]))


def test_every_place_that_would_be_stored_is_refused_at_once_without_showing_the_secret(notebook):
    notebook.write(
        {
            "conf/a.yaml": f"lr: 1\nhub:\n  login: {TOKEN}\n",
            "helper.py": f"API_KEY = '{HEX}'",
            "conf/hub.txt": TOKEN,
            "conf/b.gin": f"hub.login = {TOKEN!r}",
        }
    )
    notebook.run(
        f"import argparse, sys\nbare = {TOKEN!r}\nconfig = {{'login': bare}}",
        f"args = argparse.Namespace(token={HEX!r})\nsys.argv = ['x', '--token', args.token]",
        "import getpass\ngetpass.getpass = lambda: 'open sesame'\ntyped = getpass.getpass()",
    )
    refusal = notebook.refusal(
        f"import helper\nprint(bare, config, args, typed, str('conf'), {SHAPES['index']!r})"
    )
    places = [
        "`bare`",
        "`config['login']`",
        "`args.token`",
        "`typed`",
        "sys.argv",
        "conf/a.yaml, line 3",
        "conf/hub.txt",
        "conf/b.gin",
    ]
    assert [
        each for each in [*places, "helper.py, line 1", "a URL with a password"] if each not in refusal
    ] == []
    assert not any(secret in refusal for secret in (TOKEN, HEX, "s3cr3t", "sesame"))


def test_a_module_that_the_job_does_not_import_stays_behind_with_its_secret(notebook):
    notebook.write({"kit/__init__.py": "", "kit/net.py": "SIZE = 3", "kit/upload.py": f"KEY = {TOKEN!r}"})
    job = notebook.pack("from kit.net import SIZE\nanswer = SIZE", pull=["answer"])
    assert (job.run().answer(), job.holds(TOKEN)) == (3, False)
    assert "kit/upload.py stays behind" in job.warnings[0]
    assert "kit/upload.py, line 1, holds" in notebook.refusal("import kit.upload")


def test_a_configuration_file_with_a_known_secret_is_refused_as_a_string_is(notebook):
    notebook.write({"train.yaml": "login: open-sesame"})
    refusal = notebook.refusal("open('train.yaml')", secrets={"LOGIN": "open-sesame"})
    assert "train.yaml holds the value of the secret LOGIN" in refusal


def test_a_secret_that_an_object_leaves_out_of_its_pickle_is_no_reason_to_refuse(notebook):
    notebook.write({"rows.json": json.dumps([{"url": SHAPES["s3"]}] * 30)})
    notebook.run("class Client:\n    def __getstate__(self): return {}", f"c = Client(); c.token = {TOKEN!r}")
    assert not notebook.pack("c, 'rows.json'").holds(TOKEN)


@pytest.mark.usefixtures("project")
def test_a_secret_among_the_arguments_or_flags_is_refused():
    with pytest.raises(dtrain.DTrainError) as refusal:
        submit("pass", "--api-key", HEX, setup=f"curl '{SHAPES['slack hook']}'", procs=HEX)
    said = str(refusal.value)
    assert "An argument holds an access token" in said and "--setup holds a webhook" in said
    assert HEX not in said and "hooks.slack" not in said
    plan = submit("pass", backend="ray", address="https://ray.test", token=SHAPES["jwt"], dry_run=True)
    assert SHAPES["jwt"] not in plan
