# MLflow, its database and the standing Ray cluster. Deleting them keeps every volume and every job.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: histotune
resources:
  - postgres.yaml
  - mlflow.yaml
components:
  - ../components/ray-cluster
