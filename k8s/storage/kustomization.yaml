# What outlives every cluster and job. Deleting this kustomization deletes all runs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: histotune
resources:
  - namespace.yaml
  - network.yaml
  - volumes.yaml
components:
  - ../site
