# The standing cluster, for `ray job submit`. Each RayJob gets a copy of this spec: see ../job.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: histotune
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token, secretName: ray-token}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300 # Outlasts the pause between two stages. A worker's caches go with it.
    resources:
      requests: {cpu: 250m, memory: 512Mi}
      limits: {cpu: 500m, memory: 512Mi}
    securityContext: &unprivileged
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}

  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      num-cpus: "0" # The head runs drivers, and no trials.
      object-store-memory: "1000000000" # It lives in /dev/shm, which counts toward the pod's memory.
    template:
      metadata:
        labels: {app: ray}
        annotations:
          cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
      spec:
        enableServiceLinks: false
        securityContext: &user
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch # Or every start would walk through all tiles.
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray
            image: histotune
            env: &env
              - {name: HISTOTUNE_HOME, value: /histotune}
              - {name: HISTOTUNE_CACHE, value: /cache}
              # Together within a worker's ephemeral-storage.
              - {name: HISTOTUNE_PIXEL_CACHE_GB, value: "30"}
              - {name: HISTOTUNE_TRUNK_CACHE_GB, value: "35"}
              - {name: HISTOTUNE_SOURCE_CACHE_GB, value: "12"}
              - {name: HF_HOME, value: /histotune/weights/huggingface}
              - {name: KERAS_HOME, value: /histotune/weights/keras}
              - {name: MLFLOW_TRACKING_URI, value: "http://mlflow:5000"}
              - {name: MLFLOW_TRACKING_USERNAME, value: histotune}
              - name: MLFLOW_TRACKING_PASSWORD
                valueFrom:
                  secretKeyRef: {name: mlflow, key: password}
            envFrom: &credentials
              - secretRef: {name: credentials, optional: true}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
            volumeMounts: &mounts
              - {name: data, mountPath: /histotune/data}
              - {name: weights, mountPath: /histotune/weights}
              - {name: runs, mountPath: /histotune/runs}
              - {name: cache, mountPath: /cache}
            resources:
              requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 10Gi}
              # The driver loads an hf-hub: model once, to check it. A billion parameters can take 9 GB.
              limits: {cpu: "4", memory: 16Gi, ephemeral-storage: 40Gi}
            # The path and port are KubeRay's own. A node that is busy training may answer late, so it gets ten minutes.
            readinessProbe: &ready
              httpGet: {path: /api/healthz, port: 52365}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 10
            livenessProbe: &alive
              httpGet: {path: /api/healthz, port: 52365}
              timeoutSeconds: 5
              failureThreshold: 60
            securityContext: *unprivileged
        volumes: &volumes
          - name: data
            persistentVolumeClaim: {claimName: data}
          - name: weights
            persistentVolumeClaim: {claimName: weights}
          - name: runs
            persistentVolumeClaim: {claimName: runs}
          - name: cache
            emptyDir: {}

  # One kind of worker only: a study learns what the cluster offers from the first one that starts.
  workerGroupSpecs:
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 1
      rayStartParams:
        object-store-memory: "1000000000"
      template:
        metadata:
          labels: {app: ray}
        spec:
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext: *user
          containers:
            - name: ray
              image: histotune
              env: *env
              envFrom: *credentials
              volumeMounts: *mounts
              resources:
                requests: {cpu: "4", memory: 16Gi, ephemeral-storage: 80Gi}
                limits: {cpu: "4", memory: 16Gi, ephemeral-storage: 80Gi}
              readinessProbe: *ready
              livenessProbe: *alive
              securityContext: *unprivileged
          volumes: *volumes
