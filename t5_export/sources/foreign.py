"""Names the checkpoints that hold a T5 in a form that is not read here, and says how to convert them."""

import os
import re

from t5_export.errors import InputError
from t5_export.system import files

_T5X_STEP = re.compile(r"checkpoint_\d+")
_T5X_CONTENT = re.compile(r"target\..+|_METADATA|_CHECKPOINT_METADATA")
# Each file, its framework, and the argument with which transformers loads it.
OTHER_WEIGHTS = {
    "flax_model.msgpack": ("Flax", "from_flax"),
    "flax_model.msgpack.index.json": ("Flax", "from_flax"),
    "tf_model.h5": ("Keras", "from_tf"),
    "tf_model.h5.index.json": ("Keras", "from_tf"),
}


def other_framework(location: str, filename: str) -> InputError:
    framework, argument = OTHER_WEIGHTS[filename]
    return InputError(
        f"{location} holds only {framework} weights, in {filename}.\nConvert them with transformers 4: "
        f"AutoModelForSeq2SeqLM.from_pretrained(path, {argument}=True).save_pretrained(path)."
    )


def refuse_if_known(location: str) -> None:
    is_directory = files.is_dir(location)
    names = files.list_dir(location) if is_directory else [os.path.basename(location)]
    if filename := next((name for name in OTHER_WEIGHTS if name in names), None):
        raise other_framework(location, filename)
    own_name = os.path.basename(location.rstrip("/"))
    is_step = _T5X_STEP.fullmatch(own_name) and "checkpoint" in names
    if is_step or any(_T5X_STEP.fullmatch(name) or _T5X_CONTENT.fullmatch(name) for name in names):
        raise InputError(
            f"{location} is a T5X checkpoint, which cannot be read directly.\nConvert it with transformers' "
            "script models/t5/convert_t5x_checkpoint_to_pytorch.py, and export what that saves."
        )
