# ray job submit --working-dir . --runtime-env searches/runtime-env.yaml -- searches/hybrid_b3.py --out /shared/run
# Without this, a job runs the histotune that the cluster has installed, and not the one that was submitted.
py_modules:
  - platform/histotune
excludes:
  - docs/
  - tests/
