"""A graph as text, with a line for each step."""

import textwrap
from collections.abc import Container

from gradwire_graph.graph import Function, Node, Op
from gradwire_graph.ops.sources import Constant
from gradwire_graph.subgraph import HigherOrder


def show(function: Function) -> str:
    nodes = [node for step in (function.inputs, *function.steps) for node in step]
    names = {node: f"v{number}" for number, node in enumerate(nodes)}

    def declared(step: tuple[Node, ...]) -> str:
        return ", ".join(f"{names[node]}: {node.dtype}{list(node.shape)}" for node in step)

    lines = [f"function({declared(function.inputs)})"]
    for step in function.steps:
        op, inputs = step[0].op, [names[node] for node in step[0].inputs]
        subgraphs = op.subgraphs() if isinstance(op, HigherOrder) else {}
        lines.append(f"  {declared(step)} = {op.name}({', '.join(inputs + _attributes(op, subgraphs))})")
        lines += [textwrap.indent(f"{name} = {show(each.function)}", "    ") for name, each in subgraphs.items()]
    return "\n".join([*lines, f"  return {', '.join(names[node] for node in function.outputs)}"])


def _attributes(op: Op, left_out: Container[str]) -> list[str]:
    if isinstance(op, Constant):
        return [str(op.evaluate())]
    return [f"{name}={getattr(op, name)}" for name in op.attributes() if name not in left_out]
