"""Importing this registers every operator as a `torch.library` custom op, in the namespace `jitattn`."""

import importlib

from jitattn.runtime import registry

for _package in registry.built_in().values():
    importlib.import_module(f"{_package}.dispatcher")
