# Vertex AI takes images from Artifact Registry, so `upload` has Cloud Build put this one there, unchanged.
FROM docker.io/tensorflow/serving:2.19.0
