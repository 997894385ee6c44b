"""What Helm makes of the chart, and of good and bad values."""

import base64
import os
import re
import subprocess

import pytest
import yaml
from doc_snippets import DOCS, snippets
from helm_chart import CHART, HELM, Release, helm, template
from lab import CHECKOUT

ROLES = ("driver", "worker")


def container(release, role):
    return release.pod(role)["spec"]["containers"][0]


def variables(release):
    return {each["name"]: each["value"] for each in container(release, "worker")["env"]}


def test_the_chart_passes_lint():
    result = helm("lint", "--strict", CHART)
    assert result.returncode == 0, result.stdout


def test_every_image_that_is_named_is_a_stage_of_the_dockerfile_at_our_version():
    version = re.search(r"roundel VERSION (\S+)", (CHECKOUT / "CMakeLists.txt").read_text())[1]
    dockerfile = (CHECKOUT / "deploy/Dockerfile").read_text()
    stages = re.findall(r"^FROM base AS (\w+)", dockerfile, re.MULTILINE)
    assert sorted(stages) == ["cpu", "gpu", "ray"]
    for stage in stages:
        release = Release({"image": {"variant": stage}})
        assert container(release, "driver")["image"] == f"roundel:{version}-{stage}"
    for file in ("deploy/Dockerfile", "deploy/mpijob.yaml", "docs/guides/kubernetes.md"):
        assert set(re.findall(r":([\d.]+)-", (CHECKOUT / file).read_text())) == {version}


def test_the_manual_installs_the_chart_and_names_its_driver():
    install, *_, follow = snippets("guides/kubernetes.md", "sh")[1].splitlines()
    result = subprocess.run(
        ["bash", "-euc", install.replace("helm install", f"{HELM} template")],
        cwd=CHECKOUT,
        env={**os.environ, "REPOSITORY": "mine:5000/team/roundel"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert 'image: "mine:5000/team/roundel:' in result.stdout
    assert f"  name: {follow.partition('job/')[2]}\n" in result.stdout


def test_the_manual_has_every_value():
    page = (DOCS / "guides/kubernetes.md").read_text()
    for name, value in yaml.safe_load((CHART / "values.yaml").read_text()).items():
        is_section = name in ("image", "driver", "worker", "ssh")
        for path in [f"{name}.{key}" for key in value] if is_section else [name]:
            assert f"`{path}`" in page


def test_gpus_become_slots_and_every_pod_gets_the_resources_and_volumes():
    release = Release(snippets("guides/kubernetes.md", "yaml")[0])
    assert release.file("hostfile").splitlines() == [
        "mnist-1-driver slots=4",
        *(f"mnist-1-worker-{index}.mnist-1 slots=4" for index in range(3)),
    ]
    assert variables(release) == {"TOTAL_SLOTS": "16"}
    for role in ROLES:
        assert container(release, role)["resources"] == {"limits": {"nvidia.com/gpu": 4}}
        assert {"name": "data", "mountPath": "/data"} in container(release, role)["volumeMounts"]
        assert release.pod(role)["spec"]["volumes"][-1]["name"] == "data"


def test_every_pod_gets_what_a_gpu_cluster_asks_for_and_by_default_none_of_it():
    values = yaml.safe_load(snippets("guides/kubernetes.md", "yaml")[2])
    labels = values.pop("podLabels")
    values["hostNetwork"] = True
    release, default = Release({**values, "podLabels": labels}), Release()
    for role in ROLES:
        assert values.items() <= release.pod(role)["spec"].items()
        assert labels.items() <= release.pod(role)["metadata"]["labels"].items()
        assert not values.keys() & default.pod(role)["spec"].keys()


def test_the_chart_adds_no_account_to_a_passwd_that_the_user_mounts():
    mount = {"name": "own", "mountPath": "/etc/passwd"}
    release = Release({"volumeMounts": [mount]})
    mounts = container(release, "worker")["volumeMounts"]
    assert [each for each in mounts if each["mountPath"] == "/etc/passwd"] == [mount]
    assert "initContainers" not in release.pod("worker")["spec"]


def test_every_object_is_named_for_the_revision_since_a_job_cannot_be_changed():
    names = [each["metadata"]["name"] for each in Release(release="run").objects]
    assert sorted(names) == ["run-1", "run-1", "run-1", "run-1-driver", "run-1-worker"]


def test_each_run_gets_a_key_of_its_own():
    one, other = (Release().find("Secret")["data"]["private"] for _ in range(2))
    assert one != other
    assert b"PRIVATE KEY" in base64.b64decode(one)


@pytest.mark.parametrize(
    "command",
    [
        "true",
        "1e3",
        "- a: [b, {c}] # d",
        "  echo 'it'\"'s\" $HOME $(date) $$ `id` \\n {{ .Release.Name }} {{ fail 1 }} <no value> ",
        "cat <<E\n---\nkind: Pod\n...\n\ttab\r\nE\n\n",
        "echo größe 数 🙂 \x1b[0m %s %!",
    ],
)
def test_a_command_stays_text(command):
    release = Release({"driver": {"command": command}})
    assert release.file("command") == command
    assert len(release.objects) == 5


def test_variables_stay_text_and_numbers_keep_their_digits():
    release = Release("env: {BYTES: 134217728, 'NO': 'no', EMPTY: '', TEXT: '$(BYTES) {{ 1 }}'}")
    expected = {"BYTES": "134217728", "NO": "no", "EMPTY": "", "TEXT": "$$(BYTES) {{ 1 }}"}
    assert variables(release) == {"TOTAL_SLOTS": "3", **expected}


def test_a_value_that_may_be_absent_may_be_null():
    optional = ["slots", "env", "resources", "volumes", "podAnnotations", "securityContext"]
    optional += ["envFrom", "hostNetwork", "podLabels", "runtimeClassName", "volumeMounts"]
    values = {**dict.fromkeys(optional), "ssh": {"privateKey": None}, "image": {"tag": None}}
    assert Release(values).file("hostfile") == Release().file("hostfile")


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ("workers: 2", "workers"),
        ("worker: {number: -1}", "worker.number"),
        ("worker: {number: two}", "worker.number"),
        ("driver: {args: [mpiexec]}", "args"),
        ("driver: {command: [python, train.py]}", "driver.command"),
        ("driver: {command: ' '}", "driver.command"),
        ("image: {variant: tpu}", "cpu.*gpu.*ray"),
        ("image: {tag: 1.10}", "image.tag"),
        ("image: {repository: 'roundel:1'}", "image.repository"),
        ("image: {repository: roundel.}", "image.repository"),
        ("env: {DEBUG: on}", "DEBUG"),
        ("hostNetwork: 'yes'", "hostNetwork"),
        ("podLabels: {queue: 1}", "queue"),
        ("podLabels: {roundel/run: mine}", "roundel/run, which the chart sets itself"),
        ("shmSize: 2GB", "shmSize"),
        ("ssh: {port: 22}", "ssh.port"),
        ("ssh: {privateKey: '-----BEGIN RSA PRIVATE KEY-----'}", "not the Base64 of a private"),
        ("ssh: {publicKey: ssh-rsa AAAA}", "not the Base64 of a public"),
        ("ssh: {publicKey: c3NoLXJzYSBBQUFB}", "needs its ssh.privateKey"),
        ("resources: {nvidia.com/gpu: 1}", "nvidia.com/gpu"),
        ("resources: {limits: {nvidia.com/gpu: 1}}", "set image.variant to gpu"),
    ],
)
def test_a_bad_value_is_named(values, complaint):
    result = template(values)
    assert result.returncode == 1
    assert re.search(complaint, result.stderr), result.stderr


@pytest.mark.parametrize("name", ["1st", "v1.2", "x" * 41])
def test_a_release_name_that_fits_no_host_name_is_refused(name):
    assert "becomes part of host names" in template(release=name).stderr
