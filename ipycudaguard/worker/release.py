"""Lets go of a cell's copies. Their originals live on, so no finalizer may run for them."""

import gc
import weakref

import torch

from ipycudaguard.introspection import is_a
from ipycudaguard.state.graph.table import ObjectTable


def release(table: ObjectTable) -> None:
    for finalizer in [value for value in table.objects.values() if type(value) is weakref.finalize]:
        finalizer.detach()
    classes = {id(type(value)): type(value) for value in table.objects.values()}
    finalizers = {
        owner: vars(owner)["__del__"]
        for cls in classes.values()
        for owner in cls.__mro__
        if "__del__" in vars(owner) and not is_a(vars(owner)["__del__"], type(object.__init__))
    }
    del classes
    for owner in finalizers:
        type.__setattr__(owner, "__del__", lambda self: None)
    try:
        table.clear()
        gc.collect()
    finally:
        for owner, method in finalizers.items():
            if owner.__module__ != "__main__":  # the notebook's classes end with the cell
                type.__setattr__(owner, "__del__", method)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
