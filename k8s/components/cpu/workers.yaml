- op: replace
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "8", memory: 32Gi, ephemeral-storage: 80Gi}
    limits: {cpu: "8", memory: 32Gi, ephemeral-storage: 80Gi}
