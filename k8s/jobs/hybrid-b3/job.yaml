apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: hybrid-b3
spec:
  entrypoint: histotune run hybrid_b3 --out /histotune/runs/hybrid-b3
