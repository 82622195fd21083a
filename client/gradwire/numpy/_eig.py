"""`eig`, whose results for a real matrix are real if all its eigenvalues are."""

import weakref
from typing import Any, NamedTuple

import numpy as np

from gradwire._trace.arrays.tracer import lift, located_trace, steps
from gradwire._trace.bytecode.running import attribute_being_read
from gradwire._trace.concrete.undecided import truth_of, undecided
from gradwire._trace.dispatch.table import supports
from gradwire._trace.recorder.trace import Trace
from gradwire._trace.recorder.values import in_order
from gradwire._trace.user_code.places import UnknownValueError, untraceable, user_frame, warn_at
from gradwire.numpy._arithmetic import inexact
from gradwire_graph.graph import Node
from gradwire_graph.ops.decompositions import Eig

_UNKNOWN = "whether eigenvalues are real depends on values that differ for each item of vmap, turn of scan or call"
_ADVICE = "use complex numbers either way, or test np.all(w.imag == 0) in gradwire.cond or np.where"
# The results that are complex only because their values could not be learnt.
_maybe_real: weakref.WeakKeyDictionary[Trace, set[Node]] = weakref.WeakKeyDictionary()


class EigResult(NamedTuple):
    eigenvalues: Any
    eigenvectors: Any


def complex_eig(a: Any) -> EigResult:
    return EigResult(*steps(Eig(), inexact(a)))


@supports("linalg.eig")
def eig(a: Any) -> EigResult:
    results = complex_eig(x := lift(a))
    if x.dtype.kind == "c":
        return results
    return EigResult(*[real_with(results.eigenvalues, each) for each in results])


supports("linalg.eigvals")(lambda a: eig(a).eigenvalues)


def real_with(values: Any, result: Any) -> Any:
    """A complex result, or its real part if all the values are real."""

    def decide() -> Any:
        are_real = truth_of(np.all(values.imag == 0))
        if are_real is None:
            _maybe_real.setdefault(located_trace(), set()).add(result._node)
            if attribute_being_read(user_frame()) == "dtype":
                warn_at(None, f"{_UNKNOWN}, so this dtype is complex where NumPy's may be real; {_ADVICE}")
        return result.real if are_real else result

    return undecided(result, decide, indifferent=(np.absolute, np.real, np.imag))


@supports("iscomplexobj")
def _is_complex(x: Any) -> bool:
    node = lift(x)._node
    if (doubtful := _maybe_real.get(located_trace())) and not doubtful.isdisjoint(_complex_ancestors(node)):
        raise untraceable(_UNKNOWN, _ADVICE, UnknownValueError)
    return bool(node.is_complex)


supports("isrealobj")(lambda x: not _is_complex(x))


def _complex_ancestors(last: Node) -> set[Node]:
    behind = in_order(last, lambda node: node.inputs if node.is_complex else ())
    return {node for node in behind if node.is_complex}
