# Apply this after crc-baytune and crc-baytune-100k have finished.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: aggregate-stats
spec:
  entrypoint: >-
    histotune run aggregate_stats /histotune/runs/crc-baytune /histotune/runs/crc-baytune-100k
    --out /histotune/runs/aggregate-stats
