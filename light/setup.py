"""The same package without TensorFlow, t5 and Mesh-TF: `pip install ./light`, in place of the full one."""

import os
import runpy
import shutil

from setuptools import find_packages, setup
from setuptools.command.sdist import sdist

# A source archive cannot reach above itself, so it holds the full package's files in this directory.
IN_ARCHIVE = "full"
ROOT = IN_ARCHIVE if os.path.isdir(IN_ARCHIVE) else os.pardir
FULL = runpy.run_path(f"{ROOT}/setup.py")


class WholeArchive(sdist):
    def make_release_tree(self, base_dir: str, files: list[str]) -> None:
        super().make_release_tree(
            base_dir, [name for name in files if not name.startswith((os.pardir, ROOT))]
        )
        for name in ("setup.py", "LICENSE", *FULL["SETTINGS"]["package_dir"].values()):
            source, copy = os.path.join(ROOT, name), os.path.join(base_dir, IN_ARCHIVE, name)
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            if os.path.isdir(source):
                shutil.copytree(source, copy, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
            else:
                shutil.copy(source, copy)


DIFFERENCES = {
    "name": "t5-export-light",
    "description": "Turn a Hugging Face checkpoint into a verified ONNX model, without TensorFlow.",
    "packages": [*find_packages(ROOT, include=["t5_export*"]), "t5_export.gin_files"],
    "package_dir": {name: f"{ROOT}/{path}" for name, path in FULL["SETTINGS"]["package_dir"].items()},
    "install_requires": FULL["EVERYWHERE"],
    "extras_require": FULL["SETTINGS"]["extras_require"] | {"cuda": FULL["CUDA"]},
    "cmdclass": FULL["SETTINGS"]["cmdclass"] | {"sdist": WholeArchive},
}
setup(**FULL["SETTINGS"] | DIFFERENCES)
