# Your settings. The storage, the standing cluster and every job include this file.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components:
  - ../components/gpu # or ../components/cpu
images:
  - {name: histotune, newName: registry.example.com/histotune, newTag: "1"}
patches:
  - target: {labelSelector: storage=shared}
    patch: |
      - {op: add, path: /spec/storageClassName, value: shared}
  - target: {kind: RayCluster}
    patch: |
      - {op: replace, path: /spec/workerGroupSpecs/0/maxReplicas, value: 8}
