"""Graphs of standard ops only, each of which ONNX Runtime's CUDA provider has a kernel for."""
