"""The same package without TensorFlow, t5 and Mesh-TF: `pip install ./light`, in place of the full one."""

import re
import runpy

from setuptools import find_packages, setup

FULL = runpy.run_path("../setup.py")
NEEDED_ONLY_WITH_TENSORFLOW = re.compile(r"(t5|mesh-tensorflow|tensorflow[\w-]*|tf-keras|h5py|setuptools)\b")
REQUIREMENTS = [*FULL["EVERYWHERE"], *FULL["WITH_CURRENT_TENSORFLOW"]]

DIFFERENCES = {
    "name": "t5-export-light",
    "description": "Turn a Hugging Face checkpoint into a verified ONNX model, without TensorFlow.",
    "packages": [*find_packages("..", include=["t5_export*"]), "t5_export.gin_files"],
    "package_dir": {name: f"../{path}" for name, path in FULL["SETTINGS"]["package_dir"].items()},
    "install_requires": [pin for pin in REQUIREMENTS if not NEEDED_ONLY_WITH_TENSORFLOW.match(pin)],
}
setup(**FULL["SETTINGS"] | DIFFERENCES)
