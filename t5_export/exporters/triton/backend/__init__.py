"""What runs inside Triton's Python backend.

An export holds `model.py` beside its weights and the rest as the package `t5_triton`, so nothing here
imports t5_export. The decoding is all `t5_runtime`'s: this only maps Triton's requests to it.
"""
