"""What a long body needs: which of its instructions are used, and how many registers their values take at once."""

from collections.abc import Sequence

from gradwire_server.compiler.kernel import Instruction, Output

# A GPU's thread has 255 registers of 32 bits. The rest are left for addresses, and for the insides of functions.
MAX_REGISTERS = 216
# With no more than these, a multiprocessor holds two blocks, and one computes while the other waits for memory.
FEW_REGISTERS = 80


def pruned(body: Sequence[Instruction], outputs: Sequence[Output]) -> tuple[list[Instruction], list[Output]]:
    """Without the instructions that no output depends on."""
    used = {number for output in outputs for number in _arguments_of(output)}
    for number in reversed(range(len(body))):
        if number in used:
            used.update(body[number].arguments)
    moved = {old: new for new, old in enumerate(sorted(used))}
    kept = [body[old]._replace(arguments=tuple([moved[each] for each in body[old].arguments])) for old in moved]
    return kept, [
        output._replace(value=moved[output.value], picked=None if output.picked is None else moved[output.picked])
        for output in outputs
    ]


def peak_registers(body: Sequence[Instruction], outputs: Sequence[Output], varying: Sequence[bool]) -> int:
    """For the totals, and for the values that vary from row to row. Each output goes out as soon as it is ready."""
    last_uses = {argument: number for number, instruction in enumerate(body) for argument in instruction.arguments}
    changes = [0] * (len(body) + 1)
    for number, last in last_uses.items():
        if varying[number]:
            changes[number] += registers_of(body[number])
            changes[last] -= registers_of(body[number])
    peak = now = 0
    for change in changes:
        now += change
        peak = max(peak, now)
    return peak + sum(registers_of(body[each.value]) for each in outputs if each.is_total)


def registers_of(instruction: Instruction) -> int:
    return 2 if instruction.dtype.itemsize == 8 else 1


def _arguments_of(output: Output) -> list[int]:
    return [output.value] if output.picked is None else [output.value, output.picked]
