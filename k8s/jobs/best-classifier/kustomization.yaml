apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: histotune
resources:
  - job.yaml
components:
  - ../../components/job
patches:
  # A budget is planned for the running workers, and KubeRay submits the job once these have started. The final stage
  # trains three models at once. The deadline releases the workers of a cluster that cannot schedule all three.
  - target: {kind: RayJob}
    patch: |
      - {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/minReplicas, value: 3}
      - {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/replicas, value: 3}
      - {op: add, path: /spec/preRunningDeadlineSeconds, value: 1800}
