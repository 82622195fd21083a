"""The error for a framework that is not installed."""

import importlib.util


def require(framework: str) -> None:
    if importlib.util.find_spec(framework) is None:
        raise ModuleNotFoundError(
            f"gradwire.{framework} needs {framework}; install it, or the extra gradwire[{framework}]", name=framework
        )
