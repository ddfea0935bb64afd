"""Reads Mesh-TF model directories and live models."""
