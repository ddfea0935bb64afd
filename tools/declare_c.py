"""Writes the Python side of the C library's interface. Run it after an edit of t5.h.

Parsing that header as each process starts would add a tenth to the time to the first answer.
"""

import hashlib
import io
import re
from pathlib import Path

import cffi

COMPILED = Path(__file__).parents[1] / "t5_export/runtime/backends/compiled"


def declarations() -> str:
    header = (COMPILED / "c/t5.h").read_text("utf-8")
    ffi, code = cffi.FFI(), io.StringIO()
    ffi.cdef(re.sub(r"(?m)^(#.*|T5_API)", "", header))
    ffi.set_source("declarations", None)
    ffi.emit_python_code(code)
    digest = hashlib.sha256(header.encode()).hexdigest()
    notice = "# Written from c/t5.h by `python -m tools.declare_c`.\n# ruff: noqa\n# fmt: off\n"
    return f'{notice}{code.getvalue()}HEADER_DIGEST = "{digest}"\n'


if __name__ == "__main__":
    (COMPILED / "declarations.py").write_text(declarations(), "utf-8")
