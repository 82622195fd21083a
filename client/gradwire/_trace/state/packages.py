"""Which code is the user's, and which is a library's."""

import functools
import os
import sys
import sysconfig
from typing import Any

_OURS = "gradwire", "gradwire_graph", "gradwire_proto"
# A function of theirs may be traced, but that does not make them the user's.
_NUMERICAL = "numpy", "scipy", "sklearn", "pandas", "xarray"


def package_of(thing: Any) -> str:
    """Of a function, a class or an instance."""
    while type(thing) is functools.partial:
        thing = thing.func
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def is_library(module: object, own_package: str) -> bool:
    """Whatever is installed is a library, but for the package of the function that is being traced."""
    package = str(module).partition(".")[0]
    if package in _OURS or package in _NUMERICAL:
        return True
    is_standard, is_installed = _origin(package)
    return is_standard or (is_installed and package != own_package)


@functools.lru_cache(maxsize=1024)
def _origin(package: str) -> tuple[bool, bool]:
    """Whether it is in the standard library, and whether it has been installed."""
    module = sys.modules.get(package)
    file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
    is_standard = package in sys.stdlib_module_names and (not file or file.startswith(sysconfig.get_path("stdlib")))
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    return is_standard or package in sys.builtin_module_names, is_installed and package != "__main__"
