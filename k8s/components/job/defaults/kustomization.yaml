# A component of its own, so that the site's settings are applied after it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: job.yaml
    target: {kind: RayJob}
