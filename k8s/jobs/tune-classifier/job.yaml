apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tune-classifier
spec:
  entrypoint: histotune run tune_classifier --data kather2016 --out /histotune/runs/tune-classifier
