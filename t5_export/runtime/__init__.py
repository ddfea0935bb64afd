"""Runs an ONNX export."""
