"""Security and configuration rules that an API server does not enforce."""

import re
from pathlib import Path

import yaml

from histotune.core.paths import get_home_directory
from histotune.data import cache
from histotune.data.readers import catalog


def test_every_container_has_requests_limits_and_probes(manifests):
    assert {container["name"] for container in manifests.list_containers()} == {
        "ray",
        "submitter",
        "mlflow",
        "postgres",
    }
    autoscalers = [cluster["autoscalerOptions"] for cluster in manifests.find_by_key("headGroupSpec")]
    for container in manifests.list_containers() + manifests.list_init_containers() + autoscalers:
        assert {"cpu", "memory"} <= container["resources"]["requests"].keys() & container["resources"]["limits"].keys()
        assert container["securityContext"] == {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    for container in manifests.list_containers():  # KubeRay has no field for the autoscaler's probes.
        assert {"readinessProbe", "livenessProbe"} <= container.keys()


def test_no_pod_runs_as_root(manifests):
    for pod in manifests.find_by_key("containers"):
        assert pod["securityContext"]["runAsNonRoot"] is True
        assert pod["securityContext"]["runAsUser"] > 0


def test_no_service_is_exposed_outside_cluster(manifests):
    assert not manifests.find_by_kind("Ingress")
    assert {service["spec"].get("type", "ClusterIP") for service in manifests.find_by_kind("Service")} == {"ClusterIP"}
    assert {head["serviceType"] for head in manifests.find_by_key("serviceType")} == {"ClusterIP"}
    for key in ("hostPort", "hostNetwork", "nodePort", "externalIPs", "enableIngress", "headService", "ipBlock"):
        assert not manifests.find_by_key(key)
    assert manifests.get_object("NetworkPolicy", "closed")["spec"] == {"podSelector": {}, "policyTypes": ["Ingress"]}


def test_network_policies_allow_only_required_clients(base_manifests):
    (head, worker), submitter = (
        base_manifests.find_by_key("rayStartParams"),
        base_manifests.find_by_key("submitterPodTemplate")[0],
    )
    templates = {
        "head": head["template"],
        "worker": worker["template"],
        "submitter": submitter["submitterPodTemplate"],
        "mlflow": base_manifests.get_object("Deployment", "mlflow")["spec"]["template"],
        "postgres": base_manifests.get_object("StatefulSet", "postgres")["spec"]["template"],
    }
    pods = {name: template["metadata"]["labels"] for name, template in templates.items()}
    pods |= {"operator": {"app.kubernetes.io/component": "kuberay-operator"}, "unrelated": {}}

    def selects_pod(selector_owner, pod):
        return selector_owner["podSelector"].get("matchLabels", {}).items() <= pods[pod].items()

    def list_allowed_clients(pod, port):
        return {
            client
            for policy in base_manifests.find_by_kind("NetworkPolicy")
            if selects_pod(policy["spec"], pod)
            for rule in policy["spec"].get("ingress", [])
            if {"port": port} in rule.get("ports", [{"port": port}])
            for client in pods
            if any(selects_pod(peer, client) for peer in rule["from"])
        }

    ray_pods = {"head", "worker", "submitter"}
    assert (
        list_allowed_clients("head", 6379)
        == list_allowed_clients("worker", 10002)
        == list_allowed_clients("mlflow", 5000)
        == ray_pods
    )
    assert list_allowed_clients("head", 8265) == ray_pods | {"operator"}
    assert list_allowed_clients("postgres", 5432) == {"mlflow"}


def test_secrets_are_references_that_the_manual_creates(manifests, manual):
    assert not manifests.find_by_kind("Secret")
    for variable in (variable for container in manifests.list_containers() for variable in container.get("env", [])):
        assert "valueFrom" in variable or not re.search("PASSWORD|TOKEN|SECRET|KEY", variable["name"])
    required_secrets = {
        (ref["secretKeyRef"]["name"], ref["secretKeyRef"]["key"]) for ref in manifests.find_by_key("secretKeyRef")
    }
    for cluster in manifests.find_by_key("headGroupSpec"):
        assert cluster["authOptions"]["mode"] == "token"
        required_secrets.add((cluster["authOptions"]["secretName"], "auth_token"))
    assert required_secrets == set(re.findall(r"create secret generic (\S+) --from-file=(\w+)=", manual))


def test_nodes_share_data_weights_and_runs_but_not_caches(manifests, monkeypatch):
    for group in manifests.find_by_key("rayStartParams"):
        pod = group["template"]["spec"]
        (container,) = pod["containers"]
        environment = {variable["name"]: variable.get("value", "") for variable in container["env"]}
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        paths_by_volume = {
            "data": [catalog.get_archive_path("kather2016"), cache.get_shared_cache_path("zips", 1)],
            "weights": [Path(environment["HF_HOME"]), Path(environment["KERAS_HOME"])],
            "runs": [get_home_directory() / "runs"],
            "cache": [cache.get_node_cache_path("pixels", 1)],
        }
        mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        for name, paths in paths_by_volume.items():
            assert all(path.is_relative_to(mounts[name]) for path in paths)
        assert "emptyDir" in volumes.pop("cache")
        for volume in volumes.values():
            claim = manifests.get_object("PersistentVolumeClaim", volume["persistentVolumeClaim"]["claimName"])
            assert claim["spec"]["accessModes"] == ["ReadWriteMany"]


def test_cache_limits_fit_worker_disk(manifests):
    (workers,) = manifests.get_object("RayCluster", "histotune")["spec"]["workerGroupSpecs"]
    (container,) = workers["template"]["spec"]["containers"]
    environment = {variable["name"]: variable.get("value") for variable in container["env"]}
    cache_gb = sum(int(environment[f"HISTOTUNE_{kind}_CACHE_GB"]) for kind in ("PIXEL", "TRUNK", "SOURCE"))
    assert cache_gb < int(container["resources"]["limits"]["ephemeral-storage"].removesuffix("Gi"))


def test_storage_cluster_and_jobs_share_no_object(build_site, site, repository_root):
    def list_kinds(kustomization):
        return {manifest["kind"] for manifest in build_site(site, kustomization).objects}

    assert list_kinds("storage") == {"Namespace", "PersistentVolumeClaim", "NetworkPolicy"}
    assert list_kinds("cluster") == {"Service", "Deployment", "StatefulSet", "RayCluster"}
    assert not build_site(site).find_by_key("persistentVolumeClaimRetentionPolicy")  # The default retains claims.
    for directory in (repository_root / "k8s/jobs").iterdir():
        (job,) = build_site(site, f"jobs/{directory.name}").objects
        assert (job["kind"], job["metadata"]) == ("RayJob", {"name": directory.name, "namespace": "histotune"})


def test_every_job_uses_site_cluster_and_has_deadline(manifests):
    cluster = manifests.get_object("RayCluster", "histotune")["spec"]
    (workers,) = cluster["workerGroupSpecs"]
    assert cluster["enableInTreeAutoscaling"]
    assert cluster["headGroupSpec"]["rayStartParams"]["num-cpus"] == "0"
    assert workers["minReplicas"] == 0 < workers["maxReplicas"]
    assert manifests.find_by_kind("RayJob")
    for job in manifests.find_by_kind("RayJob"):
        spec = job["spec"]
        assert len(job["metadata"]["name"]) <= 47
        initial_count = 3 if "--budget" in spec["entrypoint"] else 0  # A budget is planned for the running workers.
        expected_workers = workers | {"replicas": initial_count, "minReplicas": initial_count}
        assert spec["rayClusterSpec"] == cluster | {"workerGroupSpecs": [expected_workers]}
        assert spec["shutdownAfterJobFinishes"] and "suspend" not in spec
        assert min(spec["ttlSecondsAfterFinished"], spec["activeDeadlineSeconds"], spec["backoffLimit"]) > 0


def test_submitter_fails_before_kuberay_stops_retrying(manifests, manual, repository_root):
    """KubeRay 1.7 retries a job whose submitter has failed, but not one whose status checks have failed for 300 s."""
    (variable,) = yaml.safe_load((repository_root / "k8s/kuberay-values.yaml").read_text("utf-8"))["env"]
    assert variable["name"] == "RAYJOB_STATUS_CHECK_TIMEOUT_SECONDS" and "--values k8s/kuberay-values.yaml" in manual
    for job in manifests.find_by_key("submitterPodTemplate"):
        pod = job["submitterPodTemplate"]["spec"]
        probe = pod["containers"][0]["livenessProbe"]
        detection_seconds = probe["failureThreshold"] * (probe["periodSeconds"] + probe["timeoutSeconds"])
        attempt_count = job["submitterConfig"]["backoffLimit"] + 1
        assert attempt_count * (detection_seconds + pod["terminationGracePeriodSeconds"]) <= 240
        assert int(variable["value"]) >= job["activeDeadlineSeconds"]


def test_only_gpu_site_requests_gpus(build_site):
    assert not build_site("cpu").find_by_key("nvidia.com/gpu")
    (workers,) = build_site("gpu").get_object("RayCluster", "histotune")["spec"]["workerGroupSpecs"]
    pod = workers["template"]["spec"]
    assert pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "1"
    assert [toleration["key"] for toleration in pod["tolerations"]] == ["nvidia.com/gpu"]


def test_site_patches_every_pod_and_shared_volume(build_site):
    manifests = build_site("cpu")
    containers = manifests.list_containers() + manifests.list_init_containers()
    images = {container["image"] for container in containers if container["name"] != "postgres"}
    assert images == {"registry.example.com/histotune:1"}
    claims = manifests.find_by_kind("PersistentVolumeClaim")
    assert {claim["spec"]["storageClassName"] for claim in claims} == {"shared"}
    assert {group["maxReplicas"] for group in manifests.find_by_key("maxReplicas")} == {16}
