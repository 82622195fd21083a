"""The error for a framework that is not installed."""

import importlib.util


def require(framework: str, *others: str) -> None:
    for name in framework, *others:
        if importlib.util.find_spec(name) is None:
            raise ModuleNotFoundError(
                f"gradwire.{framework} needs {name}; install it, or the extra gradwire[{framework}]", name=name
            )
