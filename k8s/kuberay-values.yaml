# Values for KubeRay's Helm chart.
env:
  # By default, 300 s of failed status checks fail a job with no retry. When a node with both the head and the submitter
  # becomes unreachable, Kubernetes takes longer than that to remove their pods. This equals activeDeadlineSeconds.
  - {name: RAYJOB_STATUS_CHECK_TIMEOUT_SECONDS, value: "1209600"}
