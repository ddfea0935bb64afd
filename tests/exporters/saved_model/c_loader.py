"""Runs a SavedModel through the C++ loader that TensorFlow Serving uses, importing neither it nor us.

usage: c_loader.py DIRECTORY INPUT_OP OUTPUT_OP TEXT...
"""

import ctypes as c
import importlib.util
import json
import sys
from pathlib import Path

STRING, STRING_BYTES = 7, 24


class Port(c.Structure):
    _fields_ = [("operation", c.c_void_p), ("index", c.c_int)]


def package(name):
    return Path(importlib.util.find_spec(name).submodule_search_locations[0])


c.CDLL(str(package("tensorflow") / "libtensorflow_framework.so.2"), c.RTLD_GLOBAL)
library = c.CDLL(str(package("tensorflow") / "libtensorflow_cc.so.2"), c.RTLD_GLOBAL)


def call(name, *arguments):
    function = getattr(library, name)
    function.restype = c.c_void_p
    return c.c_void_p(function(*arguments))


status = call("TF_NewStatus")


def checked(name, *arguments):
    result = call(name, *arguments, status)
    if message := c.string_at(call("TF_Message", status)):
        sys.exit(message.decode())
    return result


def elements(tensor, count):
    return [c.c_void_p(call("TF_TensorData", tensor).value + STRING_BYTES * n) for n in range(count)]


directory, input_op, output_op, *texts = (word.encode() for word in sys.argv[1:])
checked("TF_LoadLibrary", bytes(package("tensorflow_text") / "python/ops/_sentencepiece_tokenizer.so"))
graph, tags = call("TF_NewGraph"), (c.c_char_p * 1)(b"serve")
session = checked(
    "TF_LoadSessionFromSavedModel", call("TF_NewSessionOptions"), None, directory, tags, 1, graph, None
)
request = call(
    "TF_AllocateTensor", STRING, (c.c_int64 * 1)(len(texts)), 1, c.c_size_t(STRING_BYTES * len(texts))
)
for element, text in zip(elements(request, len(texts)), texts, strict=True):
    c.memset(element, 0, STRING_BYTES)
    call("TF_StringCopy", element, text, c.c_size_t(len(text)))
fed, fetched = (Port(call("TF_GraphOperationByName", graph, name), 0) for name in (input_op, output_op))
reply = c.c_void_p()
checked(
    "TF_SessionRun",
    session,
    None,
    c.byref(fed),
    c.byref(request),
    1,
    c.byref(fetched),
    c.byref(reply),
    1,
    None,
    0,
    None,
)
assert not {"tensorflow", "t5_export"} & sys.modules.keys()
sizes = [
    (call("TF_StringGetDataPointer", x), call("TF_StringGetSize", x).value or 0)
    for x in elements(reply, len(texts))
]
print(json.dumps([c.string_at(start, size).decode() for start, size in sizes]))
