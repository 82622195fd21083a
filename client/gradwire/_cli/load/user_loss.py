"""A workload that is the user's own loss, from FILE.py:FUNCTION."""

import dataclasses
import inspect
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gradwire._calls.request import Request
from gradwire._client import Client
from gradwire._trace.trees import map_leaves
from gradwire.numpy._sparse import is_sparse
from gradwire_proto.errors import GradwireError, InvalidArgumentError


@dataclass(frozen=True)
class UserLoss:
    file: Path
    function: str
    arguments: str = "arguments"  # the name in the file of its arguments, or of a function that returns them
    weight: float = 1.0

    def __str__(self) -> str:
        return f"{self.file.name}:{self.function}"

    def requests(self, client: Client) -> list[Request]:
        """As a training job would send it: traced once, by its first argument, and with the other arrays held."""
        with self._reporting_errors(), redirect_stdout(sys.stderr):  # the report may be going to standard output
            sys.path.insert(0, str(self.file.resolve().parent))  # as for a script, so that it finds its neighbours
            names = runpy.run_path(str(self.file), run_name=self.file.stem)
            if not callable(loss := names.get(self.function)):
                raise InvalidArgumentError(f"--loss: {self.file} has no function {self.function}")
            parameters, *data = self._arguments_for(loss, names)
            held = map_leaves(lambda x: client.hold(x) if _is_array(x) else x, data)
            request = client.value_and_grad(loss, retrace=False)._build(client, parameters, *held)
        client._call(request)  # so that any error or warning names its line
        # The generators must not need the user's classes, so they get plain arrays back.
        return [dataclasses.replace(request, finish=tuple, copied=True)]

    def _arguments_for(self, loss: Any, names: dict[str, Any]) -> tuple[Any, ...]:
        if self.arguments not in names:
            raise InvalidArgumentError(
                f"--loss: {self.file} must say what to call {self.function}{inspect.signature(loss)} with. Add a "
                f"function {self.arguments}() that returns those as a tuple, or name another with --arguments"
            )
        given = names[self.arguments]() if callable(names[self.arguments]) else names[self.arguments]
        return tuple(given) if type(given) in (tuple, list) and given else (given,)

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except GradwireError:
            raise
        except (Exception, SystemExit) as error:
            theirs = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(self.file)]
            lines = traceback.format_list(theirs) + traceback.format_exception_only(error)
            raise InvalidArgumentError(f"--loss: {self} failed:\n{''.join(lines).rstrip()}") from None


def parse_loss(text: str) -> UserLoss:
    file, _, function = text.strip().rpartition(":")
    if not file or not function.strip().isidentifier():
        raise ValueError(f"{text!r} is not FILE.py:FUNCTION, such as model.py:loss")
    if not (path := Path(file.strip()).expanduser()).is_file():
        raise ValueError(f"there is no file {file}")
    return UserLoss(path, function.strip())


def _is_array(x: Any) -> bool:
    return (type(x) in (np.ndarray, np.memmap) and x.ndim > 0 and x.dtype.kind not in "OSU") or is_sparse(x)
