apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: crc-baytune
spec:
  entrypoint: histotune run crc_baytune --out /histotune/runs/crc-baytune
