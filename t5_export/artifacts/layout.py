"""The names of an export's files. `runtime.versions` has those that the runtime itself opens."""

import os

from t5_export.runtime import versions
from t5_export.system import files
from t5_export.tf_files import names

MANIFEST = versions.MANIFEST
SAVED_MODEL_MANIFEST = versions.SAVED_MODEL_MANIFEST
ELMO_MIX = f"{names.EXTRA_ASSETS}/elmo_mix.json"
RUNTIME_PACKAGE = "t5_runtime"
REQUIREMENTS = versions.REQUIREMENTS
DOCKERFILE = versions.DOCKERFILE
DOCKERIGNORE = versions.DOCKERIGNORE
CUDA_REQUIREMENTS = versions.CUDA_REQUIREMENTS
CUDA_DOCKERFILE = versions.CUDA_DOCKERFILE
TRITON_CONFIG = "config.pbtxt"
TRITON_BACKEND = "model.py"
TRITON_PACKAGE = "t5_triton"
# A version is taken for whole once one of these is there, so on an object store they go last.
MARKS_OF_COMPLETION = (MANIFEST, *names.GRAPHS)


def is_saved_model(version: str) -> bool:
    return names.graph_in(version) is not None


def is_complete(version: str) -> bool:
    return any(files.exists(os.path.join(version, name)) for name in MARKS_OF_COMPLETION)


def is_triton_model(directory: str) -> bool:
    return files.exists(os.path.join(directory, TRITON_CONFIG))
