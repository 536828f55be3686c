apiVersion: v1
kind: Service
metadata:
  name: mlflow
spec:
  selector: {app: mlflow}
  ports:
    - {name: http, port: 5000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mlflow
spec:
  strategy: {type: Recreate} # The old server must stop before the database is migrated.
  selector:
    matchLabels: {app: mlflow}
  template:
    metadata:
      labels: {app: mlflow}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # Or the Service sets MLFLOW_PORT to an address, which MLflow reads as its own setting.
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: migrate
          image: histotune
          command: [mlflow, db, upgrade, &database "postgresql+psycopg2://mlflow@postgres/mlflow"]
          env:
            # psycopg2 reads this variable, so the password needs no escaping and is in no command line or log.
            - &database-password
              name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: postgres, key: password}
            - {name: MLFLOW_MODEL_CATALOG_URI, value: ""} # By default MLflow fetches a price list from GitHub.
          resources: &resources
            requests: {cpu: 500m, memory: 2Gi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext: &unprivileged
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      containers:
        - name: mlflow
          image: histotune
          # MLflow's own application, with a login and without its assistant, which `mlflow server` cannot disable.
          command:
            - uvicorn
            - histotune.tracking.ui:create_server_app
            - --factory
            - --host=0.0.0.0
            - --port=5000
            - --ws=none
            - --lifespan=off
            - --no-access-log
          env:
            - *database-password
            - {name: MLFLOW_TRACKING_URI, value: *database}
            - name: MLFLOW_TRACKING_PASSWORD
              valueFrom:
                secretKeyRef: {name: mlflow, key: password}
            - {name: MLFLOW_ARTIFACTS_DESTINATION, value: /artifacts}
            - {name: MLFLOW_SERVER_ALLOWED_HOSTS, value: "mlflow:5000,localhost:*,127.0.0.1:*"}
            - {name: MLFLOW_LOGGING_LEVEL, value: WARNING}
          ports:
            - {name: http, containerPort: 5000}
          volumeMounts:
            - {name: artifacts, mountPath: /artifacts}
          resources: *resources
          startupProbe:
            httpGet: &health {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe: {httpGet: *health, timeoutSeconds: 5}
          livenessProbe: {httpGet: *health, timeoutSeconds: 5, failureThreshold: 12}
          securityContext: *unprivileged
      volumes:
        - name: artifacts
          persistentVolumeClaim: {claimName: artifacts}
