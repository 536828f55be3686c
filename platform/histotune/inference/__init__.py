"""Saved models, prediction, Grad-CAM and ONNX export."""
