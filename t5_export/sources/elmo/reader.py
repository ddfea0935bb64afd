"""Reads an ELMo that bilm-tf trained: options.json, with an HDF5 file or the training checkpoint."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from t5_export.errors import InputError
from t5_export.models import tensor_checks
from t5_export.models.base import LazyTensor, Source
from t5_export.models.elmo import CHARACTER_COUNT, ElmoArchitecture, ElmoModel, cell_name
from t5_export.sources.formats import hdf5_file
from t5_export.sources.formats.json_settings import JsonConfig
from t5_export.sources.request import SourceRequest
from t5_export.system import files
from t5_export.tf_files import tf_checkpoint

Tensors = dict[str, LazyTensor]

# AllenNLP's downloads put the model's name in front.
_OPTIONS = "options.json"
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HDF5_SUFFIXES = (".hdf5", ".h5", ".hdf")
_T5_CONFIGS = {"config.json", "operative_config.gin"}
_ANOTHER_MODEL = re.compile(r"checkpoint[-_]\d+|adapter_config\.json|.+\.safetensors|pytorch_model.*")
# The optimizer's slots, the counters, and the softmax, which only training uses.
_NOT_WEIGHTS = re.compile(r"/Adagrad(_\d+)?$|^(lm/)?softmax/|^(global_step|train_perplexity)$")
_CELL_VARIABLE = re.compile(r"RNN_(\d)/rnn/(?:multi_rnn_cell/cell_(\d+)/)?lstm_cell/(.+)")
_CELL_PARTS = {"kernel": "W_0", "bias": "B", "projection/kernel": "W_P_0"}


def recognizes(request: SourceRequest) -> bool:
    directory, named = _split(request.model_dir)
    if not files.is_dir(directory):
        return False
    names = files.list_dir(directory)
    if named and not any(name.startswith(named) for name in names):
        return False
    if named and files.exists(request.model_dir) and named.endswith((_OPTIONS, ".hdf5")):
        return True
    # Other programs write files such as run_options.json and cache.hdf5, so only the content is proof.
    options = [name for name in names if name.endswith(_OPTIONS)]
    if any(_describes_elmo(os.path.join(directory, name)) for name in options):
        return not _T5_CONFIGS & {*names}
    is_another_model = _T5_CONFIGS & {*names} or any(_ANOTHER_MODEL.fullmatch(name) for name in names)
    return not is_another_model and any(name == _OPTIONS or name.endswith(".hdf5") for name in names)


def _describes_elmo(path: str) -> bool:
    try:
        return bool(files.read_json(path).keys() & {"lstm", "char_cnn"})
    except InputError:
        return False


def _split(location: str) -> tuple[str, str]:
    """The directory, and the file or checkpoint prefix in it that `location` names, if any."""
    if files.is_dir(location):
        return location, ""
    return os.path.dirname(location) or ".", os.path.basename(location)


def read(request: SourceRequest) -> ElmoModel:
    if request.vocabulary:
        raise InputError(f"{request.model_dir} is an ELMo, which reads characters.\nLeave --vocabulary out.")
    directory, named = _split(request.model_dir)
    options = _options_file(directory, named)
    architecture = _architecture(JsonConfig(options))
    notes: list[str] = []
    step = None
    used: tuple[str, ...]
    if where := _hdf5_file(request, directory, named):
        tensors, used = _hdf5_tensors(where), (where,)
    else:
        location = directory if named.endswith(_OPTIONS) else request.model_dir
        checkpoint = tf_checkpoint.find(location, request.checkpoint_step, scopes="")
        where, step, used = checkpoint.prefix, checkpoint.step, checkpoint.files
        tensors = _checkpoint_tensors(checkpoint)
        notes += checkpoint.notes
    if (table := tensors.get("char_embed")) and table.shape[:1] == (CHARACTER_COUNT + 1,):
        tensors["char_embed"] = _without_spare_row(table, notes)
    tensor_checks.check_tensors(
        where,
        architecture.tensor_shapes(),
        {name: tensor.shape for name, tensor in tensors.items()},
        f"Check that {options} is the one that these weights were trained with.",
    )
    source = Source(
        "elmo", request.model_dir, directory, (options, *used), step, request.weights, tuple(notes)
    )
    return ElmoModel(source, tensors, architecture)


def _options_file(directory: str, named: str) -> str:
    names = [name for name in files.list_dir(directory) if name.endswith(_OPTIONS) and name[0] != "."]
    sibling = re.sub(r"weights\.\w+$", _OPTIONS, named)
    names = [name for name in names if _describes_elmo(os.path.join(directory, name))] or names
    names = [name for name in (sibling, _OPTIONS) if name in names][:1] or names
    if len(names) != 1:
        raise InputError(
            f"{directory} has {'several: ' + ', '.join(names) if names else 'no'} {_OPTIONS}.\n"
            "Put the one that bilm-tf wrote beside the weights, or give its path in place of the directory's."
        )
    return os.path.join(directory, names[0])


def _architecture(options: JsonConfig) -> ElmoArchitecture:
    if not options.flag("bidirectional", True) or "char_cnn" not in options.values:
        raise InputError(
            f"{options.path} does not describe an ELMo, which has char_cnn and is bidirectional.\n"
            "Language models of whole words, or of one direction, cannot be exported."
        )
    words, lstm = options.section("char_cnn"), options.section("lstm")
    words.require("filters", "max_characters_per_token", "activation")
    lstm.require("dim", "projection_dim")
    (characters := words.section("embedding")).require("dim")
    # bilm-tf wants 261 for training and 262 afterwards, for the same weights.
    if words.whole("n_characters", CHARACTER_COUNT) not in (CHARACTER_COUNT, CHARACTER_COUNT + 1):
        raise words.refuse("n_characters", "261 or 262")
    if words.text("activation") not in ("relu", "tanh"):
        raise words.refuse("activation", "relu or tanh")
    length, filters = words.whole("max_characters_per_token", least=3), words.values["filters"]
    if length > 1000:
        raise words.refuse("max_characters_per_token", "at most 1000")
    if not (filters and isinstance(filters, list) and all(_is_filter(pair, length) for pair in filters)):
        raise words.refuse("filters", "a list of [width, number], none wider than max_characters_per_token")
    if lstm.whole("projection_dim") > lstm.whole("dim"):
        raise lstm.refuse("projection_dim", "at most dim")
    for key in ("cell_clip", "proj_clip"):
        if lstm.number(key, 1) <= 0:
            raise lstm.refuse(key, "above 0, or null")
    for section, key in ((words, "n_highway"), (lstm, "n_layers")):
        if section.whole(key, 1, least=0) > 100:
            raise section.refuse(key, "at most 100")
    return ElmoArchitecture(
        character_size=characters.whole("dim"),
        word_length=length,
        filters=tuple((int(width), int(count)) for width, count in filters),
        activation=words.text("activation"),
        highways=words.whole("n_highway", 0, least=0),
        projection_size=lstm.whole("projection_dim"),
        cell_size=lstm.whole("dim"),
        layers=lstm.whole("n_layers", 1),
        cell_clip=lstm.number("cell_clip"),
        projection_clip=lstm.number("proj_clip"),
        skip_connections=lstm.flag("use_skip_connections", False),
    )


def _is_filter(pair: Any, length: int) -> bool:
    return (
        isinstance(pair, list)
        and len(pair) == 2
        and all(isinstance(number, int | float) and number >= 1 and number % 1 == 0 for number in pair)
        and pair[0] <= length
    )


def _hdf5_file(request: SourceRequest, directory: str, named: str) -> str | None:
    """None where the training checkpoint is to be read."""
    if request.weights:
        return request.weights
    checkpoints = tf_checkpoint.survey(directory)
    if named and not named.endswith(_OPTIONS):
        return None if named in checkpoints or tf_checkpoint.is_checkpoint_file(named) else request.model_dir
    if request.checkpoint_step != -1:
        return None
    paths = [os.path.join(directory, name) for name in files.list_dir(directory) if name[0] != "."]
    paths = [path for path in paths if not files.is_dir(path) and _is_hdf5(path)]
    # Embeddings that bilm-tf dumped are HDF5 files too.
    paths = [path for path in paths if _has_weights(path)]
    sibling = os.path.join(directory, named.removesuffix(_OPTIONS) + "weights.hdf5")
    paths = [sibling] if named not in ("", _OPTIONS) and sibling in paths else paths
    if len(paths) > 1:
        raise InputError(
            f"{directory} has several weight files: {', '.join(paths)}.\nName one with --weights."
        )
    if not paths and not checkpoints:
        raise InputError(
            f"{directory} has no ELMo weights: neither an HDF5 file with char_embed nor a checkpoint.\n"
            "Copy them there, or name the HDF5 file with --weights."
        )
    if paths and any(all(needed.values()) for needed in checkpoints.values()):
        _refuse_an_outdated_dump(paths[0], tf_checkpoint.find(directory, -1, scopes=""))
    return paths[0] if paths else None


def _refuse_an_outdated_dump(path: str, newest: tf_checkpoint.Checkpoint) -> None:
    """Training may have gone on since the weights were dumped. Every step changes the first LSTM's bias."""
    name = f"{cell_name(0, 0)}/B"
    dumped, trained = _hdf5_tensors(path).get(name), _checkpoint_tensors(newest).get(name)
    if dumped and trained and not np.array_equal(dumped.read(), trained.read()):
        raise InputError(
            f"{path} and the newest checkpoint, {newest.prefix}, hold different weights.\n"
            f"Choose with --weights={path} or --checkpoint_step={newest.step}."
        )


def _is_hdf5(path: str) -> bool:
    return path.endswith(_HDF5_SUFFIXES) or files.first_bytes(path, len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE


def _has_weights(path: str) -> bool:
    with hdf5_file.opened(path) as content:
        return "char_embed" in content


def _hdf5_tensors(path: str) -> Tensors:
    return hdf5_file.read(path, lambda name: not _NOT_WEIGHTS.search(name))


def _checkpoint_tensors(checkpoint: tf_checkpoint.Checkpoint) -> Tensors:
    tensors = {}
    for variable, shape in checkpoint.shapes.items():
        if _NOT_WEIGHTS.search(variable):
            continue
        name = variable.removeprefix("lm/")
        if cell := _CELL_VARIABLE.fullmatch(name):
            name = f"{cell_name(int(cell[1]), int(cell[2] or 0))}/{_CELL_PARTS.get(cell[3], cell[3])}"
        load = functools.partial(tf_checkpoint.load, checkpoint.prefix, variable, shape)
        tensors[name] = LazyTensor(f"{variable} in {checkpoint.prefix}", shape, load)
    return tensors


def _character_rows(load: Callable[[], np.ndarray], first: int) -> np.ndarray:
    return load()[first : first + CHARACTER_COUNT]


def _without_spare_row(table: LazyTensor, notes: list[str]) -> LazyTensor:
    """bilm-tf puts a row of zeros first when it loads weights. Training with 262 never uses the last row."""
    is_padded = not table.read()[0].any()
    notes.append(
        f"char_embed has 262 rows, so its {'first, the padding' if is_padded else 'last, never trained'}, "
        "was left out."
    )
    load = functools.partial(_character_rows, table.load, int(is_padded))
    return LazyTensor(table.label, (CHARACTER_COUNT, *table.shape[1:]), load)
