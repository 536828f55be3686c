# The RayCluster with the site's settings.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - ray-cluster.yaml
components:
  - ../../site
