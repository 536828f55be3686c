"""The Dockerfile is consistent with the repository and the manifests. The image is not built: that needs Docker."""

import re
import shlex
import tomllib

import pytest


@pytest.fixture
def list_instructions(repository_root):
    """Return a function that lists the arguments of each Dockerfile instruction of one kind."""
    lines = (repository_root / "k8s/Dockerfile").read_text("utf-8").replace("\\\n", " ").splitlines()
    return lambda kind: [shlex.split(line)[1:] for line in lines if line.startswith(f"{kind} ")]


def test_build_context_contains_exactly_the_copied_files(repository_root, list_instructions):
    copied = {source for arguments in list_instructions("COPY") for source in arguments[:-1]}
    rules = [
        line for line in (repository_root / ".dockerignore").read_text("utf-8").splitlines() if not line.startswith("#")
    ]
    assert rules[0] == "*"
    assert {rule[1:] for rule in rules if rule.startswith("!")} == copied
    assert [source for source in copied if not (repository_root / source).exists()] == []


def test_install_uses_declared_extras_and_cluster_ray_version(repository_root, list_instructions, base_manifests):
    project = tomllib.loads((repository_root / "pyproject.toml").read_text("utf-8"))["project"]
    installs = [" ".join(arguments) for arguments in list_instructions("RUN") if arguments[0] == "pip"]
    assert all("-c constraints.txt" in install for install in installs)
    extras = set(re.search(r"\.\[(.*)\]", installs[-1])[1].split(","))
    assert {"s3", "postgres"} <= extras <= project["optional-dependencies"].keys()
    version = base_manifests.get_object("RayCluster", "histotune")["spec"]["rayVersion"]
    assert f"ray=={version}" in (repository_root / "constraints.txt").read_text("utf-8").split()


def test_image_has_project_python_with_compiled_standard_library(repository_root, list_instructions):
    version = (repository_root / ".python-version").read_text("utf-8").strip()
    ((image,),) = list_instructions("FROM")
    assert image.startswith(f"python:{version}-")
    (compilation,) = (arguments for arguments in list_instructions("RUN") if "compileall" in arguments)
    assert compilation[-1] == f"/usr/local/lib/python{version}"


def test_pods_run_as_image_user(list_instructions, base_manifests):
    ((user,),) = list_instructions("USER")
    security_contexts = [
        pod["securityContext"]
        for pod in base_manifests.find_by_key("containers")
        if pod["containers"][0]["name"] != "postgres"
    ]
    assert {f"{context['runAsUser']}:{context['runAsGroup']}" for context in security_contexts} == {user}


def test_image_disables_telemetry_and_cloud_metadata_queries(list_instructions):
    environment = dict(argument.split("=", 1) for arguments in list_instructions("ENV") for argument in arguments)
    assert environment["RAY_USAGE_STATS_ENABLED"] == "0"
    assert environment["MLFLOW_DISABLE_TELEMETRY"] == "true"
    assert list_instructions("RUN")[-1][-4:] == ["echo", "{}", ">", f"{environment['HOME']}/ray_bootstrap_config.yaml"]
