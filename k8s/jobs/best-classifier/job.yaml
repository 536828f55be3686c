apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: best-classifier
spec:
  entrypoint: histotune run best_classifier --data kather2016 --budget 1h --out /histotune/runs/best-classifier
