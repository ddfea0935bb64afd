"""Streams lines of text through an export."""

import contextlib
import dataclasses
import itertools
import json
import os
import re
import sys
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from tqdm import tqdm

from t5_export.artifacts import loading
from t5_export.errors import InputError
from t5_export.runtime.instance_key import KEY, with_key, without_key
from t5_export.runtime.interface import Arrays, LoadedExport, to_rows, without_padding
from t5_export.runtime.options import OptionError
from t5_export.system import files, text_lines

# The runtimes sort a request by length, so a large one wastes less; vectors are kept small for memory's sake.
_TEXT_LINES_PER_REQUEST = 512
_VECTOR_LINES_PER_REQUEST = 32


@dataclasses.dataclass(frozen=True)
class PredictSettings:
    input_file: str | None = None
    output_file: str | None = None
    as_json: bool = False
    signature: str | None = None
    options: str = ""
    threads: int | None = None


def predict_lines(path: str, settings: PredictSettings) -> None:
    source, output = settings.input_file, settings.output_file
    if source and output and os.path.realpath(source) == os.path.realpath(output):
        raise InputError(f"{output} is the input file too.\nChoose another --output_file.")
    with text_lines.open_lines(source) as lines:
        model = loading.load_quietly(path, settings.threads)
        signature = _signature(model, settings)
        try:
            model.run(signature, _request(model, signature, ["\t"], settings.options, 0))
        except OptionError as error:  # Found before an earlier output file is replaced.
            raise InputError(f"{error}.\nChange the options.") from error
        answers = _answers(model, signature, lines, settings)
        with (
            files.open_binary(output, "wb") if output else contextlib.nullcontext(sys.stdout.buffer) as stream
        ):
            if output and output.endswith(".npz"):
                _write_arrays(answers, stream)
            else:
                _write_lines(answers, stream, settings.as_json)


def _signature(model: LoadedExport, settings: PredictSettings) -> str:
    wants_details = settings.options or (settings.as_json and "generate" in model.signatures)
    name = settings.signature or ("generate" if wants_details else "serving_default")
    if name not in model.signatures:
        raise InputError(
            f"this export has no {name} signature{', which options need' if settings.options else ''}.\n"
            f"Its signatures are {', '.join(model.signatures)}."
        )
    inputs = model.signatures[name].inputs
    if "inputs" not in inputs or inputs.keys() - {"inputs", "targets", "options", KEY}:
        raise InputError(f"{name} takes {', '.join(inputs)}, which lines of text cannot fill.\nUse `serve`.")
    if settings.options and "options" not in inputs:
        raise InputError(f"{name} takes no decoding options.\nLeave them out.")
    return name


def _request(
    model: LoadedExport, signature: str, lines: list[str], options: str, before: int
) -> dict[str, Any]:
    wanted = model.signatures[signature].inputs
    columns = {"inputs": lines, "options": [options] * len(lines)}
    if "targets" in wanted:
        for number, line in enumerate(lines, before + 1):
            if line.strip() and line.count("\t") != 1:
                raise InputError(f"line {number} must have one tab.\nWrite an input, a tab and its target.")
        columns["inputs"], _, columns["targets"] = map(
            list, zip(*(x.partition("\t") for x in lines), strict=True)
        )
    return with_key({name: column for name, column in columns.items() if name in wanted}, wanted)


def _answers(
    model: LoadedExport, signature: str, lines: Iterator[str], settings: PredictSettings
) -> Iterator[Arrays]:
    gives_text = "outputs" in model.signatures[signature].outputs
    size = _TEXT_LINES_PER_REQUEST if gives_text else _VECTOR_LINES_PER_REQUEST
    is_typed = not settings.input_file and sys.stdin.isatty()
    done = 0
    with tqdm(unit=" lines", delay=2, leave=False, disable=True if is_typed else None) as bar:
        while chunk := list(itertools.islice(lines, 1 if is_typed else size)):
            outputs = model.run(signature, _request(model, signature, chunk, settings.options, done))
            yield without_key(outputs)
            done += len(chunk)
            bar.update(len(chunk))


def _write_lines(answers: Iterator[Arrays], stream: IO[bytes], as_json: bool) -> None:
    for outputs in answers:
        for row in map(without_padding, to_rows(outputs)):
            plain = row.get("outputs", row.get("scores"))
            if as_json or plain is None:
                line = json.dumps(row, ensure_ascii=False)
            else:
                # A byte-level model can emit a line break, which would shift every later line.
                line = re.sub(r"[\r\n]", " ", str(plain[0] if isinstance(plain, list) else plain))
            stream.write(line.encode() + b"\n")
        stream.flush()


def _write_arrays(answers: Iterator[Arrays], stream: IO[bytes]) -> None:
    """Writes the array `NAME/I` for each output and each line, counted from 0."""
    with zipfile.ZipFile(stream, "w") as archive:
        rows = (
            dict(zip(part, row, strict=True)) for part in answers for row in zip(*part.values(), strict=True)
        )
        for number, row in enumerate(rows):
            for name, value in without_padding(row).items():
                array = np.asarray(value)
                if array.dtype.kind in "OS":
                    array = np.char.decode(array.astype(bytes), "utf-8", "replace")
                with archive.open(f"{name}/{number}.npy", "w") as entry:
                    np.lib.format.write_array(entry, array, allow_pickle=False)
