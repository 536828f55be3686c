- op: replace
  path: /spec/workerGroupSpecs/0/groupName
  value: gpu
# Up to four trials share a card, and each needs a core.
- op: replace
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "4", memory: 24Gi, ephemeral-storage: 80Gi, nvidia.com/gpu: "1"}
    limits: {cpu: "4", memory: 24Gi, ephemeral-storage: 80Gi, nvidia.com/gpu: "1"}
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/tolerations
  value:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
