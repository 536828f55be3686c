# Pods on different nodes share these, so their storage class must offer ReadWriteMany and file locks.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: data
  labels: {storage: shared}
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: weights
  labels: {storage: shared}
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: runs
  labels: {storage: shared}
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 200Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: artifacts
  labels: {storage: shared}
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
