"""A graph as text, with a line for each step."""

from gradwire_graph.graph import Function, Node, Op
from gradwire_graph.ops.sources import Constant


def show(function: Function) -> str:
    nodes = [node for step in (function.inputs, *function.steps) for node in step]
    names = {node: f"v{number}" for number, node in enumerate(nodes)}

    def declared(step: tuple[Node, ...]) -> str:
        return ", ".join(f"{names[node]}: {node.dtype}{list(node.shape)}" for node in step)

    lines = [f"function({declared(function.inputs)})"]
    for step in function.steps:
        op, inputs = step[0].op, [names[node] for node in step[0].inputs]
        lines.append(f"  {declared(step)} = {op.name}({', '.join(inputs + _attributes(op))})")
    return "\n".join([*lines, f"  return {', '.join(names[node] for node in function.outputs)}"])


def _attributes(op: Op) -> list[str]:
    if isinstance(op, Constant):
        return [str(op.evaluate())]
    return [f"{name}={getattr(op, name)}" for name in op.attributes()]
