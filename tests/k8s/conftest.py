import functools
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

REPOSITORY_ROOT = Path(__file__).parents[2]
JOB_NAMES = sorted(directory.name for directory in (REPOSITORY_ROOT / "k8s/jobs").iterdir())
KUSTOMIZATIONS = ["storage", "cluster", *(f"jobs/{name}" for name in JOB_NAMES)]
SITE_EDITS = {"gpu": {}, "cpu": {"- ../components/gpu": "- ../components/cpu", "value: 8": "value: 16"}}
"""The replacements in k8s/site/kustomization.yaml for each tested site. `gpu` is the shipped file."""


class Manifests:
    """The Kubernetes objects of a multi-document YAML text."""

    def __init__(self, text):
        self.objects = list(yaml.load_all(text, yaml.CSafeLoader))

    def find_by_kind(self, kind):
        return [manifest for manifest in self.objects if manifest["kind"] == kind]

    def get_object(self, kind, name):
        (manifest,) = (manifest for manifest in self.find_by_kind(kind) if manifest["metadata"]["name"] == name)
        return manifest

    def find_by_key(self, key):
        """Return every mapping that contains `key`, at any depth."""

        def iterate_matches(node):
            if isinstance(node, dict):
                yield from [node] if key in node else []
                node = list(node.values())
            for child in node if isinstance(node, list) else ():
                yield from iterate_matches(child)

        return list(iterate_matches(self.objects))

    def list_containers(self):
        return [container for pod in self.find_by_key("containers") for container in pod["containers"]]

    def list_init_containers(self):
        return [container for pod in self.find_by_key("initContainers") for container in pod["initContainers"]]


@pytest.fixture(scope="session")
def repository_root():
    return REPOSITORY_ROOT


@pytest.fixture(scope="session")
def find_program():
    """Return a function that gives a program's path, and skips the test if the program is not installed."""
    return lambda name: shutil.which(name) or pytest.skip(f"needs {name} on PATH")


@pytest.fixture(scope="session")
def manual():
    return (REPOSITORY_ROOT / "docs/kubernetes.md").read_text("utf-8")


@pytest.fixture(scope="session")
def site_directories(tmp_path_factory):
    """Return a copy of k8s/ for each site."""
    directories = {}
    for site, edits in SITE_EDITS.items():
        directories[site] = shutil.copytree(REPOSITORY_ROOT / "k8s", tmp_path_factory.mktemp(site) / "k8s")
        path = directories[site] / "site/kustomization.yaml"
        for old, new in edits.items():
            path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
    return directories


@pytest.fixture(scope="session")
def build_site(site_directories, find_program):
    """Return a function that gives the manifests of the named kustomizations of a site, by default of all."""

    @functools.cache
    def run_kustomize(directory):
        command = [find_program("kustomize"), "build", directory]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def build_site(site, *kustomizations):
        directories = [site_directories[site] / name for name in kustomizations or KUSTOMIZATIONS]
        return Manifests("---\n".join(map(run_kustomize, directories)))

    return build_site


@pytest.fixture(scope="session")
def base_manifests():
    """Return the manifests as they are in their files, read without kustomize."""
    paths = sorted((REPOSITORY_ROOT / "k8s").rglob("*.yaml"))
    excluded_names = {"kustomization.yaml", "workers.yaml", "kuberay-values.yaml"}
    return Manifests("---\n".join(path.read_text("utf-8") for path in paths if path.name not in excluded_names))


@pytest.fixture(params=SITE_EDITS)
def site(request):
    return request.param


@pytest.fixture
def manifests(build_site, site):
    return build_site(site)
