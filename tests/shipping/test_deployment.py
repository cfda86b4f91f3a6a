"""The image and the manifests, as far as they can be checked without Docker or a cluster."""

import os
import re
import subprocess
import venv
from pathlib import Path

import kubernetes_validate
import packaging
import pytest
import yaml

from rigs.servers import free_port
from spectre.link import keys
from spectre.settings import RELEASE, Settings
from tests.doubles.stand_in_packages import add_package, add_wheel

ROOT = Path(__file__).parents[2]
MANIFESTS = ROOT / "configs/kubernetes"
KUSTOMIZATION = yaml.safe_load((MANIFESTS / "kustomization.yaml").read_text())
OBJECTS = {
    (item["kind"], item["metadata"]["name"]): item
    for name in KUSTOMIZATION["resources"]
    for item in yaml.safe_load_all((MANIFESTS / name).read_text())
}


def workload(side):
    return OBJECTS["StatefulSet", f"spectre-{side}"]["spec"]


def pod(side):
    return workload(side)["template"]


@pytest.mark.parametrize("name", OBJECTS, ids="/".join)
def test_each_object_fits_the_kubernetes_schema(name):
    assert kubernetes_validate.validate(OBJECTS[name], "1.33", strict=True)


def test_the_link_is_headless_and_open_to_targets_alone():
    link = OBJECTS["Service", "spectre-link"]["spec"]
    assert link["clusterIP"] == "None" and link["selector"] == pod("drafter")["metadata"]["labels"]
    assert (
        f"--spectre-drafters=spectre-link:{Settings.zmq_port}"
        in pod("target")["spec"]["containers"][0]["args"]
    )
    rules = OBJECTS["NetworkPolicy", "spectre-drafter"]["spec"]["ingress"]
    (rule,) = [rule for rule in rules if {"port": Settings.zmq_port} in rule["ports"]]
    assert rule["from"] == [{"podSelector": {"matchLabels": pod("target")["metadata"]["labels"]}}]


@pytest.mark.parametrize("side", ["target", "drafter"])
def test_each_secret_holds_what_keygen_wrote_for_that_side(side, tmp_path):
    keys.generate(tmp_path / "spectre-keys")
    name = pod(side)["spec"]["volumes"][0]["secret"]["secretName"]
    (secret,) = [secret for secret in KUSTOMIZATION["secretGenerator"] if secret["name"] == name]
    assert {tmp_path / file for file in secret["files"]} == set((tmp_path / "spectre-keys" / side).iterdir())


@pytest.mark.parametrize("side", ["target", "drafter"])
def test_pods_go_to_gpu_nodes_and_only_there(side):
    spec = pod(side)["spec"]
    (resource,) = spec["containers"][0]["resources"]["limits"]
    assert {"key": resource, "operator": "Exists", "effect": "NoSchedule"} in spec["tolerations"]
    required = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    rules = [rule for term in required["nodeSelectorTerms"] for rule in term["matchExpressions"]]
    assert any(rule["key"].startswith(resource) for rule in rules)
    assert {rule["operator"] for rule in rules} <= {"In", "Exists", "Gt"}
    # A bare GPU label would put a target on a card too small for its weights.
    assert side == "drafter" or all(rule.get("values") not in (None, ["true"], ["nvidia"]) for rule in rules)


@pytest.mark.parametrize("side", ["target", "drafter"])
def test_each_server_gets_an_admin_key_from_its_secret_and_not_in_its_arguments(side, tmp_path):
    from tests.plugin.test_flags import parse

    keys.generate(tmp_path)
    (container,) = pod(side)["spec"]["containers"]
    (mount,) = [mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] == "keys"]
    words = [word.replace(mount, str(tmp_path / side)) for word in container["args"]]
    key = parse([*words, f"--port={free_port()}", f"--spectre-zmq-port={free_port()}"]).admin_api_key
    assert key in (tmp_path / side / keys.ADMIN_FILE).read_text() and key not in " ".join(words)


@pytest.mark.parametrize("side", ["target", "drafter"])
def test_each_replica_downloads_to_a_volume_that_outlives_it(side):
    (container,) = pod(side)["spec"]["containers"]
    cache = {variable["name"]: variable["value"] for variable in container["env"]}["HF_HOME"]
    (volume,) = [mount["name"] for mount in container["volumeMounts"] if mount["mountPath"] == cache]
    assert volume in [claim["metadata"]["name"] for claim in workload(side)["volumeClaimTemplates"]]


EXISTING = """
apiVersion: apps/v1
kind: Deployment
metadata: {name: chat}
spec:
  selector: {matchLabels: {app: chat}}
  template:
    metadata: {labels: {app: chat}}
    spec:
      containers:
        - name: server
          image: lmsysorg/sglang:v0.5.23
          command: [python3, -m, sglang.launch_server]
          args: [--model-path, some/model, --host, 0.0.0.0]
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
"""


def patched(side):
    """Applies the kinds of JSON Patch that we use, and fails on a missing path as Kubernetes does."""
    deployment = yaml.safe_load(EXISTING)
    for change in yaml.safe_load((MANIFESTS / f"borrow/{side}-patch.yaml").read_text()):
        parent, (_, *path, last) = deployment, change["path"].split("/")
        for step in path:
            parent = parent[int(step) if isinstance(parent, list) else step]
        assert change["op"] == ("replace" if last in parent else "add")
        if last == "-":
            parent.append(change["value"])
        else:
            parent[last] = change["value"]
    return deployment


@pytest.mark.parametrize("side", ["target", "drafter"])
def test_a_patch_gives_an_existing_deployment_its_role_and_keys(side, tmp_path):
    from tests.plugin.test_flags import parse

    deployment = patched(side)
    assert kubernetes_validate.validate(deployment, "1.33", strict=True)
    spec = deployment["spec"]["template"]["spec"]
    (container,) = spec["containers"]
    (volume,) = [volume for volume in spec["volumes"] if "secret" in volume]
    (mount,) = [mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] == volume["name"]]
    secret = f"secret generic {volume['secret']['secretName']} --from-file spectre-keys/{side}"
    assert secret in (ROOT / "docs/kubernetes.md").read_text()
    keys.generate(tmp_path)
    words = [word.replace(f"={mount}", f"={tmp_path / side}") for word in container["args"]]
    args = parse([*words, f"--port={free_port()}", f"--spectre-zmq-port={free_port()}"])
    assert side.startswith(args._spectre.role) and args._spectre.keys and args.model_path == "some/model"


def test_a_patched_target_finds_the_patched_drafters_and_nothing_else():
    link = yaml.safe_load((MANIFESTS / "borrow/link.yaml").read_text())
    assert kubernetes_validate.validate(link, "1.33", strict=True) and link["spec"]["clusterIP"] == "None"
    target, drafter = (patched(side)["spec"]["template"] for side in ("target", "drafter"))
    selector = link["spec"]["selector"].items()
    assert selector <= drafter["metadata"]["labels"].items()
    assert not selector <= target["metadata"]["labels"].items()
    address = f"{link['metadata']['name']}:{Settings.zmq_port}"
    assert f"--spectre-drafters={address}" in target["spec"]["containers"][0]["args"]


def test_the_manifests_and_their_page_name_this_release():
    text = "".join(path.read_text() for path in (*MANIFESTS.rglob("*.yaml"), ROOT / "docs/kubernetes.md"))
    assert set(re.findall(r"sglang-spectre:([\w.]+)", text)) == {RELEASE}


@pytest.fixture
def build_image(tmp_path):
    """Runs the Dockerfile's RUN line where stand-ins are the base's packages, the index and SPECTRE."""
    pip = pytest.importorskip("pip")
    base, index, context = tmp_path / "base", tmp_path / "index", tmp_path / "context"
    venv.create(base, symlinks=True)
    (site,) = base.glob("lib/*/site-packages")
    for module in (pip, packaging):
        (site / module.__name__).symlink_to(Path(module.__file__).parent)
    for name, version in (("sglang", "0.5.23"), ("nccl", "1"), ("numpy", "2"), ("pyzmq", "27")):
        add_wheel(index, name, version)
    add_wheel(index, "matplotlib", "1", requires=["numpy", "cycler"])
    add_wheel(index, "matplotlib", "2", requires=["numpy>=2"])
    add_wheel(index, "cycler", "1")
    needs = ["sglang==0.5.23", "matplotlib", "pyzmq>=26", 'ruff; extra == "dev"']
    ours = add_wheel(context, "sglang_spectre", "1", needs, "[console_scripts]\nspectre = builtins:print\n")
    (line,) = re.findall(r"^RUN (.*)", (ROOT / "Dockerfile").read_text().replace("\\\n", ""), re.MULTILINE)
    line = line.replace("/opt/spectre/", f"{ROOT}/").replace("/opt/spectre", str(ours))
    offline = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(index)}

    def build(**versions):
        for name, version in versions.items():
            add_package(site, name, version, requires=["nccl==1"] if name == "sglang" else [])
        environment = {"PATH": str(base / "bin"), **offline}
        done = subprocess.run(line, shell=True, env=environment, cwd=base, capture_output=True, text=True)
        return done, {folder.stem for folder in site.glob("*.dist-info")}

    return build


def test_the_image_adds_what_is_missing_and_replaces_nothing(build_image):
    done, packages = build_image(sglang="0.5.23+cu130", nccl="2", numpy="1", pyzmq="26", debian="1ubuntu1")
    assert done.returncode == 0, done.stderr
    kept = {"sglang-0.5.23+cu130", "nccl-2", "numpy-1", "pyzmq-26", "debian-1ubuntu1"}
    assert packages == kept | {"sglang_spectre-1", "matplotlib-1", "cycler-1"}


@pytest.mark.parametrize(
    ("base", "cause"),
    [
        ({"sglang": "0.5.22"}, "needs sglang==0.5.23, but the base image has sglang 0.5.22"),
        ({}, "the base image has no sglang"),
        ({"sglang": "0.5.23", "pyzmq": "25"}, "needs pyzmq>=26, but the base image has pyzmq 25"),
    ],
)
def test_an_unsuitable_base_fails_the_build(build_image, base, cause):
    done, _ = build_image(**base)
    assert done.returncode != 0 and cause in done.stderr.splitlines()[-1]
