"""Runs a SavedModel through the C++ loader that TensorFlow Serving uses, importing neither it nor us.

usage: c_loader.py DIRECTORY INPUT_OP OUTPUT_OP TEXT...
       c_loader.py DIRECTORY < calls.json

Each call has `feeds`, from an op's name to a list of texts, and `fetches`, the names of ops that give text.
The second form prints a list of texts for each fetch of each call.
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


def elements(tensor):
    count = call("TF_TensorElementCount", tensor).value or 0
    return [c.c_void_p(call("TF_TensorData", tensor).value + STRING_BYTES * n) for n in range(count)]


def to_tensor(texts):
    shape, size = (c.c_int64 * 1)(len(texts)), c.c_size_t(STRING_BYTES * len(texts))
    tensor = call("TF_AllocateTensor", STRING, shape, 1, size)
    for element, text in zip(elements(tensor), texts, strict=True):
        c.memset(element, 0, STRING_BYTES)
        encoded = text.encode(errors="surrogateescape")
        call("TF_StringCopy", element, encoded, c.c_size_t(len(encoded)))
    return tensor


def to_texts(tensor):
    return [
        c.string_at(call("TF_StringGetDataPointer", x), call("TF_StringGetSize", x).value or 0).decode()
        for x in elements(c.c_void_p(tensor))
    ]


def ports(names):
    found = [Port(call("TF_GraphOperationByName", graph, name.encode()), 0) for name in names]
    return (Port * len(found))(*found)


def run(feeds, fetches):
    request = (c.c_void_p * len(feeds))(*map(to_tensor, feeds.values()))
    reply = (c.c_void_p * len(fetches))()
    fed, fetched = (ports(feeds), request, len(feeds)), (ports(fetches), reply, len(fetches))
    checked("TF_SessionRun", session, None, *fed, *fetched, None, 0, None)
    return [to_texts(tensor) for tensor in reply]


for ops in ("_sentencepiece_tokenizer.so", "_regex_split_ops.so"):
    checked("TF_LoadLibrary", bytes(package("tensorflow_text") / "python/ops" / ops))
graph, tags, directory = call("TF_NewGraph"), (c.c_char_p * 1)(b"serve"), sys.argv[1].encode()
session = checked(
    "TF_LoadSessionFromSavedModel", call("TF_NewSessionOptions"), None, directory, tags, 1, graph, None
)
if sys.argv[2:]:
    input_op, output_op, *texts = sys.argv[2:]
    print(json.dumps(run({input_op: texts}, [output_op])[0]))
else:
    print(json.dumps([run(**one) for one in json.load(sys.stdin)]))
assert not {"tensorflow", "t5_export"} & sys.modules.keys()
