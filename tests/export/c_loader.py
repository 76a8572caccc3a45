"""Run as a script: answers through TensorFlow's C++ SavedModel loader, the one in TF Serving, without its Python."""

import ctypes
import importlib.util
import json
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

TF_STRING, STRING_BYTES = 7, 24


class Output(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


def package(name):
    return Path(importlib.util.find_spec(name).origin).parent


def main(folder, input_name, output_name, *texts):
    ctypes.CDLL(package("tensorflow") / "libtensorflow_framework.so.2", ctypes.RTLD_GLOBAL)
    library = ctypes.CDLL(package("tensorflow") / "libtensorflow_cc.so.2", ctypes.RTLD_GLOBAL)

    def call(name, *arguments, returns=c_void_p):
        function = getattr(library, name)
        function.restype = returns
        result = function(*arguments)
        return c_void_p(result) if returns is c_void_p else result

    status = call("TF_NewStatus")

    def checked(name, *arguments):
        result = call(name, *arguments, status)
        if call("TF_GetCode", status, returns=c_int):
            sys.exit(call("TF_Message", status, returns=c_char_p).decode())
        return result

    checked("TF_LoadLibrary", bytes(package("tensorflow_text") / "python/ops/_fast_wordpiece_tokenizer.so"))
    graph, options, tags = call("TF_NewGraph"), call("TF_NewSessionOptions"), (c_char_p * 1)(b"serve")
    session = checked("TF_LoadSessionFromSavedModel", options, None, folder.encode(), tags, 1, graph, None)

    def port(name):
        operation, index = name.split(":")
        return byref(Output(call("TF_GraphOperationByName", graph, operation.encode()), int(index)))

    feed = call("TF_AllocateTensor", TF_STRING, (c_int64 * 1)(len(texts)), 1, c_size_t(STRING_BYTES * len(texts)))
    for row, text in enumerate(texts):
        cell = c_void_p(call("TF_TensorData", feed).value + STRING_BYTES * row)
        call("TF_StringInit", cell)
        call("TF_StringCopy", cell, text.encode(), c_size_t(len(text.encode())))
    fetched = c_void_p()
    inputs, outputs = (port(input_name), byref(feed), 1), (port(output_name), byref(fetched), 1)
    checked("TF_SessionRun", session, None, *inputs, *outputs, None, 0, None)
    count = call("TF_TensorElementCount", fetched, returns=c_int64)
    print(json.dumps(call("TF_TensorData", fetched, returns=POINTER(ctypes.c_float))[:count]))


if __name__ == "__main__":
    main(*sys.argv[1:])
