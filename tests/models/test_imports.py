import subprocess
import sys

PROGRAM = """
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys(["ray", "mlflow", "pydantic", "optuna", "keras", "onnx", "onnxruntime"]))
import histotune.inference, histotune.models
for package in (histotune.inference, histotune.models):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
"""


def test_models_and_inference_import_without_cluster_libraries():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=300)
