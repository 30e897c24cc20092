"""On a PYTHONPATH: once the process has loaded a Triton kernel, its interpreter takes the tests' shortcuts."""

import importlib

import_module = importlib.import_module


def import_and_hasten(name, package=None):
    module = import_module(name, package)
    if name.endswith(".triton_impl"):  # no sooner: the process itself must choose the interpreter
        import_module("tests.support.interpreter.shortcuts").take_shortcuts()
    return module


importlib.import_module = import_and_hasten
