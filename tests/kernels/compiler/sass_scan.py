"""Finds writes to registers that a `wgmma` may still be reading, in the SASS of an sm_90 kernel.

A `wgmma` (`HGMMA` in SASS) runs asynchronously, and may take its left operand from four registers. The suffix `gsb0`
commits the products issued so far as one group. `WARPGROUP.DEPBAR.LE gsb0, n` waits until at most the n newest groups
are running. Until such a wait covers a product, nothing may write to its operand.
"""

import re
from typing import NamedTuple

OPERAND_REGISTERS = 4
WAIT_INSTRUCTIONS = 12  # the most in a loop that only waits

_LABEL = re.compile(r"(\S+):$")
_INSTRUCTION = re.compile(r"/\*([0-9a-f]+)\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)\s*([^;]*);")
_REGISTER = re.compile(r"R(\d+)")
_TARGET = re.compile(r"`\((\S+)\)")
# These give a predicate first, and then a register.
_TWO_RESULTS = {"ATOM", "ATOMG", "LOP3", "MATCH", "SHFL"}
# These only read the register that they name first.
_NO_RESULT = {"BAR", "BRX", "NANOSLEEP", "RET", "WARPSYNC"}


class Instruction(NamedTuple):
    address: str
    predicated: bool
    opcode: str
    modifiers: list[str]
    operands: list[str]

    def __str__(self):
        return f"{self.address} {'.'.join([self.opcode, *self.modifiers])} {', '.join(self.operands)}"

    @property
    def is_wgmma(self):
        return self.opcode.endswith("GMMA")


def register_hazards(sass):
    """Returns each instruction of `nvdisasm`'s listing that overwrites the operand of a running product."""
    code, labels = _parse(sass)
    written = [_written(instruction) for instruction in code]
    hazards = set()
    for at, instruction in enumerate(code):
        if instruction.is_wgmma and (operand := _registers(instruction.operands[1], OPERAND_REGISTERS)):
            hazards.update(later for later in _while_running(at, code, labels) if written[later] & operand)
    return [str(code[at]) for at in sorted(hazards)]


def innermost_loops(sass):
    """Returns the instructions of each loop that has no other inside it, apart from those that only wait."""
    code, labels = _parse(sass)
    branches = (
        (labels[_TARGET.search(each.operands[-1])[1]], at) for at, each in enumerate(code) if each.opcode == "BRA"
    )
    # A wait that fails jumps to a retry at the kernel's end, and back from there.
    end = max(at for at, each in enumerate(code) if each.opcode == "EXIT")
    loops = [range(first, last + 1) for first, last in branches if first + WAIT_INSTRUCTIONS < last < end]
    inner = (
        loop
        for loop in loops
        if not any(other != loop and other.start in loop and other[-1] in loop for other in loops)
    )
    return [code[loop.start : loop.stop] for loop in inner]


def _parse(sass):
    code, labels = [], {}
    for line in sass.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(code)
        elif found := _INSTRUCTION.search(line):
            address, predicate, name, operands = found.groups()
            opcode, *modifiers = name.split(".")
            code.append(Instruction(address, bool(predicate), opcode, modifiers, operands.strip().split(", ")))
    if not code:
        raise ValueError("the listing has no instructions in the form that nvdisasm prints")
    return code, labels


def _while_running(product, code, labels):
    """Yields the instructions that some path reaches between this product and the wait that covers it."""
    most_commits = 1 + max((_groups_left(each) for each in code if _is_wait(each)), default=0)
    paths, seen = [(product, 0)], set()  # an instruction, and the commits since the product was issued
    while paths:
        at, commits = paths.pop()
        instruction = code[at]
        if instruction.is_wgmma and "gsb0" in instruction.operands and not instruction.predicated:
            commits = min(commits + 1, most_commits)
        if _is_wait(instruction) and not instruction.predicated and commits > _groups_left(instruction):
            continue
        for following in _successors(at, instruction, labels):
            if following < len(code) and (following, commits) not in seen:
                seen.add((following, commits))
                paths.append((following, commits))
                yield following


def _is_wait(instruction):
    return instruction.opcode == "WARPGROUP" and "DEPBAR" in instruction.modifiers


def _groups_left(wait):
    return int(wait.operands[1], 16)


def _successors(at, instruction, labels):
    if instruction.opcode in ("BRX", "JMP", "JMX"):
        raise ValueError(f"the scan cannot follow {instruction}")
    if instruction.opcode in ("BRA", "CALL"):
        yield labels[_TARGET.search(instruction.operands[-1])[1]]
    has_condition = instruction.predicated or (instruction.opcode == "BRA" and len(instruction.operands) > 1)
    if has_condition or instruction.opcode not in ("BRA", "EXIT", "RET"):
        yield at + 1


def _written(instruction):
    if instruction.opcode in _NO_RESULT:
        return set()
    result = instruction.operands[0]
    if instruction.opcode in _TWO_RESULTS and result.startswith("P"):
        result = instruction.operands[1]
    return _registers(result, _result_registers(instruction))


def _result_registers(instruction):
    opcode, modifiers = instruction.opcode, instruction.modifiers
    if instruction.is_wgmma:  # a 64 x n tile over 128 threads
        columns = int(modifiers[0].split("x")[1])
        return columns // 4 if modifiers[1] == "F16" else columns // 2
    if opcode == "HMMA":
        return 4 if modifiers[1] == "F32" else 2
    if opcode == "LDSM" and modifiers[-1] in ("2", "4"):
        return int(modifiers[-1])
    if "128" in modifiers:
        return 4
    if "64" in modifiers or "WIDE" in modifiers or (opcode == "CS2R" and "32" not in modifiers):
        return 2
    return 1


def _registers(operand, count):
    first = _REGISTER.match(operand)
    return set(range(int(first[1]), int(first[1]) + count)) if first else set()
