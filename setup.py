"""Packaging for t5_export."""

import os
import platform
import re
import runpy
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

COMPILED = Path("t5_export/runtime/backends/compiled")


class BuildLibrary(build_ext):
    """Without a compiler the package still installs, and its onnxruntime back end answers."""

    def run(self) -> None:
        in_source = Path(__file__).parent / COMPILED
        try:
            build = runpy.run_path(str(in_source / "building.py"))["build"]
            build(in_source if self.inplace or self.editable_mode else self.build_lib / COMPILED)
        except OSError as error:
            self.warn(f"The compiled back end is left out: {error}")

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


class WheelForAnyPython(bdist_wheel):
    """The library is called through cffi, so it depends on the platform alone."""

    def get_tag(self) -> tuple[str, str, str]:
        system = super().get_tag()[2]
        libraries = b"".join(path.read_bytes() for path in Path(self.bdist_dir).rglob("*.so"))
        needed = [int(minor) for minor in re.findall(rb"GLIBC_2\.(\d+)", libraries)]
        # The library links to glibc alone, unless flags of the user's tie it to this machine.
        if needed and not os.environ.get("T5_EXPORT_CFLAGS"):
            if b"GLIBC_ABI_" in libraries:  # A feature of the loader, whose name has no version.
                needed.append(int(platform.libc_ver()[1].split(".")[1]))
            system = re.sub("^linux", f"manylinux_2_{max(17, *needed)}", system)
        return "py3", "none", system


# What the light install leaves out. t5 asks for the two nightlies, which could otherwise change any night.
WITH_TENSORFLOW = [
    "h5py>=3.10",
    "mesh-tensorflow==0.1.21",
    "seqio-nightly==0.0.18.dev20250227",
    "setuptools<81",  # tensorflow_hub imports pkg_resources.
    "t5==0.9.4",
    "tensorflow-estimator==2.15.0",
    "tfds-nightly==4.9.2.dev202308090034",
]

# TensorFlow 2.15 is the last release that ships the estimator, and it stops at Python 3.11.
# Everything here is held back to agree with it.
WITH_TENSORFLOW_2_15 = [
    "tensorflow>=2.15,<2.16",
    "tensorflow-text>=2.15,<2.16",
    "tf-keras>=2.15,<2.16",
    "tensorflow-metadata<1.16",
    "jax==0.4.34",
    "sentencepiece==0.2.0",
    "protobuf<5",
    "numpy<2",
    "onnx<1.19",
]

# Bringing the estimator back patches private modules, hence TensorFlow's upper bound.
# It and t5 import the other three and set them no upper bound, and NumPy 2.6 breaks TensorFlow 2.22.
WITH_CURRENT_TENSORFLOW = [
    "tensorflow>=2.20,<2.23",
    "tensorflow-text>=2.20,<2.23",
    "tf-keras>=2.20,<2.23",
    "jax<0.13",
    "keras<4",
    "numpy<2.6",
]

# CI runs the light install at these lower bounds.
EVERYWHERE = [
    "absl-py>=1.4",
    "aiohttp>=3.9,<4",
    "babel>=2.14",
    "cffi>=1.17,<3",
    "filelock>=3.12",
    "fsspec>=2024.12",
    "gin-config==0.5.0",
    "huggingface-hub>=0.26",
    "jinja2>=3.1.6",  # Earlier releases have holes in their sandbox.
    "ml-dtypes>=0.3",
    "msgspec>=0.19",
    "numpy>=1.26,<3",
    "onnx>=1.17,<2",
    "onnxruntime>=1.24,<2",
    "prometheus-client>=0.17",
    "psutil>=5.9",
    "safetensors>=0.4",
    "sentencepiece>=0.2",
    "tqdm>=4.66",
]

CONSTRAINTS = ["llguidance>=1.9,<2"]
TRITON = "triton>=3.5; sys_platform == 'linux'"  # The kernel compiler, and not NVIDIA's server.
CUDA = ["torch>=2.9", TRITON]
GCS = ["gcsfs>=2024.12"]
S3 = ["s3fs>=2024.12"]
TRANSLATE = ["pyromark>=0.10", "sentencex>=1.0.32,<2"]
DASK = ["dask[distributed]>=2024.1"]
METRICS = ["rouge-score>=0.1.2", "sacrebleu>=2.3,<3"]
# From 26 on, pyarrow installs beside TensorFlow 2.15's NumPy 1 but refuses to be imported.
PARQUET = ["pyarrow>=14.0.1", "pyarrow<26; python_version < '3.12'"]
# Early releases of TensorStore can only read a missing chunk as zeros, and not refuse it.
T5X = ["msgpack>=1.0", "tensorstore>=0.1.74"]
XLSX = ["defusedxml>=0.7", "openpyxl>=3.1,<3.2"]

SETTINGS = dict(  # noqa: C408
    name="t5-export",
    version="0.4.0",
    description="Turn a T5, BART, Pegasus, Marian or ELMo checkpoint into a verified, fast, text-in model.",
    license="Apache-2.0",
    python_requires=">=3.11",
    # gin/ has no __init__.py, which would shadow gin-config, so it is mapped into the package.
    packages=[*find_packages(include=["t5_export*"]), "t5_export.gin_files"],
    package_dir={"t5_export": "t5_export", "t5_export.gin_files": "gin"},
    package_data={
        "t5_export.gin_files": ["*.gin"],
        "t5_export.runtime.backends.compiled": ["c/*.[ch]", "c/*/*.[ch]"],  # Every ONNX export carries them.
        "": ["*.html", "*.txt", "py.typed", "*/Dockerfile"],
    },
    include_package_data=False,
    ext_modules=[Extension("library", [])],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForAnyPython},
    install_requires=[
        *EVERYWHERE,
        *WITH_TENSORFLOW,
        *(f"{pin}; python_version < '3.12'" for pin in WITH_TENSORFLOW_2_15),
        *(f"{pin}; python_version >= '3.12'" for pin in WITH_CURRENT_TENSORFLOW),
    ],
    extras_require={
        # What verification needs to hold an export to the checkpoint's own libraries.
        "torch": [
            "peft>=0.17",
            "sentence-transformers>=5",
            "torch>=2.6",  # Earlier releases can run code even in weights-only mode.
            "transformers>=4.56,<6",
        ],
        "constraints": CONSTRAINTS,
        # After TensorFlow 2.20 or 2.21, whose LLVM is global, importing Triton 3.7 or later crashes.
        "cuda": [*CUDA, "tensorflow>=2.22; python_version >= '3.12'"],
        "dask": DASK,
        "gcs": GCS,
        "s3": S3,
        "translate": TRANSLATE,
        "evaluate": METRICS,
        "parquet": PARQUET,
        "t5x": T5X,
        "xlsx": XLSX,
        "test": [
            *CONSTRAINTS,
            *DASK,
            "jsonschema",
            *GCS,
            *S3,
            *TRANSLATE,
            *METRICS,
            *PARQUET,
            *T5X,
            *XLSX,
            TRITON,
            "auditwheel",
            "build",
            "flask-cors",  # For moto's server.
            "flax",
            "gcp-storage-emulator",
            "hypothesis",
            "ipykernel",
            "langchain-huggingface",
            "langchain-openai",
            "libretranslatepy",
            "moto[s3]",
            "mypy",
            "nbclient",
            "nvidia-pytriton==0.7.0; python_version < '3.12' and sys_platform == 'linux'",
            "openai",
            "orbax-checkpoint",
            "peft",
            "playwright",
            "pysubs2",
            "pytest",
            "pytest-xdist>=3.8",
            "ruff",
            "tensorflow-hub",
            "tensorflow-serving-api",
            "text-generation",
            "trustme",
            "transformers==4.57.6",  # The tests build their models with it. Version 5 has tests of its own.
            "webvtt-py",
            "xlsxwriter",
        ],
        "benchmark": [
            "ctranslate2",
            "optimum-onnx==0.1.0",
            "sacrebleu",
            "transformers==4.57.6",
        ],
    },
    entry_points={"console_scripts": ["t5-export=t5_export.main:run"]},
)

if __name__ == "__main__":  # light/setup.py reads the names above.
    setup(**SETTINGS)
