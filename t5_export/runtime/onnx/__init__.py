"""ONNX Runtime's sessions, the scheduler and the searches."""
