# Completes a RayJob with the defaults of all jobs, and with a copy of the standing cluster's spec.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components:
  - defaults
  - ../ray-cluster
patches:
  # The RayCluster is only the source of the copy. This omits it from the output, so deleting a job does not delete it.
  - target: {kind: RayCluster}
    patch: |
      - {op: add, path: /metadata/annotations/config.kubernetes.io~1local-config, value: "true"}
replacements:
  - source: {kind: RayCluster, fieldPath: spec}
    targets:
      - select: {kind: RayJob}
        fieldPaths: [spec.rayClusterSpec]
        options: {create: true}
