# The paper has two datasets. This is the third, which aggregate-stats needs for a test.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: crc-baytune-100k
spec:
  entrypoint: >-
    histotune run crc_baytune --data nct-crc-he-100k --classes NORM,STR,LYM
    --out /histotune/runs/crc-baytune-100k
