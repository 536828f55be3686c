apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: every-job
spec:
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  activeDeadlineSeconds: 1209600 # 14 days.
  backoffLimit: 10 # A retry gets a new cluster, and resumes from the same --out.
  # After 300 s of failed status checks, KubeRay fails a job with no retry. It does retry a job whose submitter has
  # exited. So when the head is lost, the submitter must exit within that time, and must not be replaced.
  submitterConfig:
    backoffLimit: 0
  # KubeRay's own submitter has no security context, so this namespace would refuse it.
  submitterPodTemplate:
    metadata:
      labels: {app: ray}
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 5
      # A submitter on the head's node could not report the loss of that node.
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {ray.io/node-type: head}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: submitter
          image: histotune
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {cpu: "1", memory: 1Gi}
          # It would wait indefinitely for a lost head. The probes request the job's status rather than the head's,
          # because a replacement head is healthy but does not have the job.
          readinessProbe:
            exec: &job-exists
              command:
                - python
                - -c
                - |
                  import os, urllib.request
                  url = "http://{RAY_DASHBOARD_ADDRESS}/api/jobs/{RAY_JOB_SUBMISSION_ID}".format_map(os.environ)
                  headers = {"Authorization": "Bearer " + os.environ["RAY_AUTH_TOKEN"]}
                  urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=4)
            timeoutSeconds: 5
          livenessProbe: {exec: *job-exists, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 15}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
