"""Let the unmodified SGLang wheel start without GPU kernels.

This file only supplies empty modules. Everything that computes is in cpu_drafting.py.
"""

import os
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType


class Absent(ModuleType):
    """Stands in for sgl_kernel, which has no CPU wheel. SGLang imports its names, but then runs plain PyTorch."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*_: object, **__: object) -> None:
            raise NotImplementedError(f"{self.__name__}.{name} needs compiled kernels")

        return refuse


for module in ("sgl_kernel", "sgl_kernel.kvcacheio"):
    sys.modules[module] = Absent(module)
    sys.modules[module].__spec__ = ModuleSpec(module, None)

# torchvision's C++ operators do not load beside a CPU build of torch, and a text model never calls them.
sys.modules["torchvision._meta_registrations"] = ModuleType("torchvision._meta_registrations")

if os.environ.get("LAB_CPU_DRAFTING"):
    import_module("cpu_drafting").install()
