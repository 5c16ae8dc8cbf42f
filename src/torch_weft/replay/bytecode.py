"""Which instructions of a code object can touch state, and where their operands lie."""

import dis
import enum
import re
import sys
from types import CodeType
from typing import NamedTuple


class Action(enum.Enum):
    ATTRIBUTE = enum.auto()  # of the one operand
    SUPER_ATTRIBUTE = enum.auto()
    GLOBAL = enum.auto()
    CELL = enum.auto()
    IMPORT = enum.auto()
    ITEM = enum.auto()  # (container, key), after a value if one is stored
    MEMBERSHIP = enum.auto()  # (key, container)
    LENGTH = enum.auto()
    ITERATION = enum.auto()
    OPERATOR = enum.auto()  # C code may read all that the operands contain
    PATTERN = enum.auto()  # and their attributes too
    CALL = enum.auto()
    SPREAD_CALL = enum.auto()
    FUNCTION = enum.auto()  # makes one
    CONTEXT = enum.auto()  # enters one
    UNKNOWN = enum.auto()


class Step(NamedTuple):
    action: Action
    operands: range  # of the frame's slots
    name: str
    is_write: bool


# An action, how many operands it takes, and its instructions in Python 3.11 to 3.14.
_TABLE = (
    (Action.ATTRIBUTE, 1, "LOAD_ATTR LOAD_METHOD STORE_ATTR DELETE_ATTR IMPORT_FROM"),
    (Action.SUPER_ATTRIBUTE, 1, "LOAD_SUPER_ATTR"),
    (Action.GLOBAL, 0, "LOAD_GLOBAL STORE_GLOBAL DELETE_GLOBAL LOAD_NAME"),
    (Action.GLOBAL, 0, "LOAD_FROM_DICT_OR_GLOBALS"),
    (Action.CELL, 0, "LOAD_DEREF STORE_DEREF DELETE_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF"),
    (Action.IMPORT, 0, "IMPORT_NAME"),
    (Action.ITEM, 2, "BINARY_SUBSCR DELETE_SUBSCR"),
    (Action.ITEM, 3, "STORE_SUBSCR"),
    (Action.MEMBERSHIP, 2, "CONTAINS_OP"),
    (Action.LENGTH, 1, "TO_BOOL UNARY_NOT GET_LEN JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP"),
    (Action.LENGTH, 1, "POP_JUMP_IF_TRUE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_BACKWARD_IF_TRUE"),
    (Action.LENGTH, 1, "POP_JUMP_IF_FALSE POP_JUMP_FORWARD_IF_FALSE POP_JUMP_BACKWARD_IF_FALSE"),
    (Action.ITERATION, 1, "GET_ITER GET_YIELD_FROM_ITER GET_AITER GET_AWAITABLE UNPACK_SEQUENCE"),
    (Action.ITERATION, 1, "UNPACK_EX LIST_EXTEND SET_UPDATE DICT_UPDATE DICT_MERGE"),
    (Action.ITERATION, 2, "MATCH_KEYS"),
    (Action.ITERATION, 3, "BINARY_SLICE"),
    (Action.OPERATOR, 1, "UNARY_NEGATIVE UNARY_POSITIVE UNARY_INVERT CALL_INTRINSIC_1"),
    (Action.OPERATOR, 1, "FORMAT_VALUE FORMAT_SIMPLE CONVERT_VALUE"),
    (Action.OPERATOR, 2, "BINARY_OP COMPARE_OP FORMAT_WITH_SPEC"),
    (Action.OPERATOR, 4, "STORE_SLICE"),
    (Action.PATTERN, 3, "MATCH_CLASS"),
    (Action.CALL, 2, "PRECALL" if sys.version_info < (3, 12) else "CALL CALL_KW"),
    (Action.SPREAD_CALL, 3 if sys.version_info < (3, 14) else 4, "CALL_FUNCTION_EX"),
    (Action.FUNCTION, 1, "MAKE_FUNCTION"),
    (Action.CONTEXT, 1, "BEFORE_WITH"),
)
# These only move references between the stack and the frame's own variables, or go on with what
# one of the above has begun.
_HARMLESS = re.compile(
    r"(LOAD|STORE|DELETE)_FAST\w*|(STORE|DELETE)_NAME|BUILD_\w+|JUMP_\w+|POP_JUMP_\w*IF_\w*NONE"
    r"|LOAD_(CONST|CLOSURE|LOCALS|BUILD_CLASS|ASSERTION_ERROR)|RETURN_\w+|END_\w+|CHECK_\w+_MATCH"
    r"|NOP|RESUME|POP_TOP|PUSH_NULL|SWAP|COPY|IS_OP|KW_NAMES|CALL|CALL_INTRINSIC_2|MAKE_CELL"
    r"|COPY_FREE_VARS|SET_FUNCTION_ATTRIBUTE|SETUP_ANNOTATIONS|MATCH_MAPPING|MATCH_SEQUENCE"
    r"|FOR_ITER|SEND|YIELD_VALUE|CLEANUP_THROW|LIST_APPEND|LIST_TO_TUPLE|SET_ADD|MAP_ADD"
    r"|RAISE_VARARGS|RERAISE|PREP_RERAISE_STAR|PUSH_EXC_INFO|POP_EXCEPT|WITH_EXCEPT_START"
    r"|LOAD_(SMALL_INT|COMMON_CONSTANT|SPECIAL)|NOT_TAKEN|POP_ITER"
)
_ACTIONS = {name: (action, count) for action, count, names in _TABLE for name in names.split()}
_ENDS = frozenset(
    {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
    | {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
)
_JUMPS = frozenset(dis.hasjrel) - {dis.opmap["END_ASYNC_FOR"]}  # its target only names its loop


def plan(code: CodeType) -> dict[int, Step]:
    """By the instruction's offset."""
    instructions = list(dis.get_instructions(code))
    depths = _stack_depths(code, instructions)
    variables = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    steps: dict[int, Step] = {}
    offsets = []
    for instruction in instructions:
        offsets.append(instruction.offset)  # the event may come at a prefix
        if instruction.opname == "EXTENDED_ARG":
            continue
        if instruction.opname not in _ACTIONS:
            if not _HARMLESS.fullmatch(instruction.opname):
                steps[instruction.offset] = Step(
                    Action.UNKNOWN, range(0), instruction.opname, False
                )
        elif instruction.offset in depths:
            step = _step(instruction, variables + depths[instruction.offset])
            steps.update(dict.fromkeys(offsets, step))
        offsets = []
    return steps


def _step(instruction: dis.Instruction, top: int) -> Step:
    opname, argument = instruction.opname, instruction.arg or 0
    action, count = _ACTIONS[opname]
    if action is Action.CALL:
        count, top = count + argument, top - (opname == "CALL_KW")
    elif action is Action.SPREAD_CALL:
        count += argument & 1
    elif action is Action.CELL:
        count, top = 1, argument + 1
    elif opname == "BINARY_OP" and instruction.argrepr == "[]":
        action = Action.ITEM
    elif opname == "FORMAT_VALUE" and argument & 4:
        count += 1
    name = instruction.argval if isinstance(instruction.argval, str) else ""
    is_write = opname.startswith(("STORE", "DELETE")) or (
        opname == "BINARY_OP" and instruction.argrepr.endswith("=")
    )
    return Step(action, range(top - count, top), name, is_write)


def _stack_depths(code: CodeType, instructions: list[dis.Instruction]) -> dict[int, int]:
    """Before each instruction that can be reached. A wrong depth would be a wild pointer."""
    position = {instruction.offset: index for index, instruction in enumerate(instructions)}
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    pending = [(0, 0), *((entry.target, entry.depth + 1 + entry.lasti) for entry in handlers)]
    depths: dict[int, int] = {}
    while pending:
        offset, depth = pending.pop()
        if depths.get(offset, depth) != depth or not 0 <= depth <= code.co_stacksize:
            raise ValueError(f"the stack of {code.co_qualname} has no fixed depth")
        if offset in depths:
            continue
        depths[offset] = depth
        instruction = instructions[position[offset]]
        opcode, argument = instruction.opcode, instruction.arg
        if opcode in _JUMPS:
            effect = dis.stack_effect(opcode, argument, jump=True)
            pending.append((instruction.argval, depth + effect))
        if instruction.opname not in _ENDS:
            is_start = instruction.opname == "RETURN_GENERATOR"  # it resumes with what is sent
            effect = 1 if is_start else dis.stack_effect(opcode, argument, jump=False)
            pending.append((instructions[position[offset] + 1].offset, depth + effect))
    return depths
