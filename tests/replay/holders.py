"""Ways in which a Python program holds a value, reads it and changes it, as source text.

In each template, {h} is the holder and {v} a value.
"""

from typing import NamedTuple

PRELUDE = """
import argparse, array, collections, contextvars, copy, dataclasses, functools
import importlib, itertools, json, math, operator, os, pickle, queue, sys, threading, types, weakref
import numpy as np, pydantic, torch

class Plain:
    def __init__(self, value):
        self.value = value

    def get(self):
        return self.value

class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value

@dataclasses.dataclass
class Record:
    value: object

class Settings(pydantic.BaseModel):
    value: object

class Lookup:
    def __init__(self, value):
        object.__setattr__(self, "table", {"value": value})

    def __getattr__(self, name):
        return self.table[name]

    def __setattr__(self, name, value):
        self.table[name] = value

class Intercepted(Plain):
    def __getattribute__(self, name):
        return object.__getattribute__(self, name)

class Guarded:
    def __init__(self, value):
        self._value = value

    value = property(lambda self: self._value, lambda self, new: setattr(self, "_value", new))

class Forwarding(Plain):
    alias = property(operator.attrgetter("value"))

class Options(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__

class Stack(list):
    pass

def having(owner, value):
    owner.value = value
    return owner

def inheriting(value):
    return type("Child", (type("Parent", (), {"value": value}),), {})()

def closing_over(value):
    def get():
        return value

    def put(new):
        nonlocal value
        value = new

    return get, put

def with_default(value):
    return lambda value=value: value

def with_keyword_default(value):
    return lambda *, value=value: value

def with_globals(value):
    return eval("lambda: value", {"value": value})

def in_context(value):
    variable = contextvars.ContextVar("value")
    variable.set(value)
    return variable

def in_queue(value):
    waiting = queue.Queue()
    waiting.put(value)
    return waiting

def in_objects(value):
    objects = np.empty(1, object)
    objects[0] = value
    return objects

def in_module(value):
    module = having(types.ModuleType(f"held_{len(modules)}"), value)
    sys.modules[module.__name__] = module
    modules.append(module.__name__)
    return module.__name__

def weakly(value, refer):
    kept.append(Plain(value))
    return refer(kept[-1])

def named(value):
    return value

def matched(holder):
    match holder:
        case object(value=value):
            return value

def matched_key(holder):
    match holder:
        case {"value": value}:
            return value

def unpacked(holder):
    first, *_ = holder
    return first

def looped(holder):
    for first in holder:
        return first

def returning(number):
    return eval(f"lambda: {number}")

def cached(number):
    source = [number]
    function = functools.cache(lambda: source[0])
    function.source = source
    return function

def in_environment(number):
    names.append(f"WEFT_TEST_VALUE_{len(names)}")
    os.environ[names[-1]] = str(number)
    return names[-1]

kept, modules, names = [], [], []
"""


class Holder(NamedTuple):
    make: str
    reads: list[str]
    writes: list[str]


_ATTRIBUTE = [
    "{h}.value",
    "getattr({h}, 'val' + 'ue'.lower())",
    "getattr({h}, 'value', None)",
    "operator.attrgetter('value')({h})",
    "next(map(getattr, [{h}], ['value']))",
    "next(map(operator.attrgetter('value'), [{h}]))",
    "functools.reduce(getattr, ['value'], {h})",
    "functools.partial(getattr, {h})('value')",
    "matched({h})",
    "eval('h.value', dict(h={h}))",
]
_OWN = [
    *_ATTRIBUTE,
    "vars({h})['value']",
    "{h}.__dict__['value']",
    "{h}.__dict__.get('value')",
    "dict(**vars({h}))['value']",
    "object.__getattribute__({h}, 'value')",
]
_COPIED = [*_OWN, "copy.copy({h}).value", "named(**vars({h}))"]
_SET = ["{h}.value = {v}", "setattr({h}, 'value', {v})"]
_SET_OWN = [*_SET, "vars({h})['value'] = {v}", "vars({h}).update(value={v})"]
_REPLACE = [*_SET_OWN, "{h}.__dict__ = dict(value={v})"]
_KEY = [
    "{h}['value']",
    "{h}.get('value')",
    "named(**{h})",
    "dict({h})['value']",
    "{{**{h}}}['value']",
    "list({h}.values())[0]",
    "next(iter({h}.items()))[1]",
    "[item for _, item in {h}.items()][0]",
    "{h}.copy()['value']",
    "operator.itemgetter('value')({h})",
    "next(map({h}.get, ['value']))",
    "({h} | dict(other=0))['value']",
    "matched_key({h})",
]
_SET_KEY = ["{h}['value'] = {v}", "{h}.update(value={v})", "{h}.clear(); {h}['value'] = {v}"]
_FIRST = [
    "{h}[0]",
    "{h}[-len({h})]",
    "list({h})[0]",
    "[*{h}][0]",
    "unpacked({h})",
    "looped({h})",
    "next(iter({h}))",
    "next(zip({h}))[0]",
    "next(enumerate({h}))[1]",
    "list(reversed({h}))[-1]",
    "next(itertools.chain({h}))",
    "next(itertools.chain.from_iterable([{h}]))",
    "sorted({h}, key=lambda _: 0)[0]",
    "(lambda *all: all[0])(*{h})",
]
_SET_FIRST = ["{h}[0] = {v}", "{h}.insert(0, {v})", "{h}.clear(); {h}.append({v})"]
_LIST = [*_FIRST, "{h}[:1][0]", "({h} + [])[0]", "({h} * 2)[0]", "copy.copy({h})[0]"]

# These hold anything, and so each other.
HOLDERS = [
    Holder("Plain({v})", [*_COPIED, "{h}.get()", "operator.methodcaller('get')({h})"], _REPLACE),
    Holder("Record({v})", [*_COPIED, "dataclasses.replace({h}).value"], _REPLACE),
    Holder("argparse.Namespace(value={v})", _COPIED, _REPLACE),
    Holder("types.SimpleNamespace(value={v})", _COPIED, _SET_OWN),
    Holder("Settings(value={v})", [*_OWN, "dict({h})['value']", "{h}.model_copy().value"], _SET),
    Holder("Intercepted({v})", _OWN, _REPLACE),
    Holder("Slotted({v})", [*_ATTRIBUTE, "copy.copy({h}).value"], _SET),
    Holder("Lookup({v})", _ATTRIBUTE, [*_SET, "{h}.table['value'] = {v}"]),
    Holder("Forwarding({v})", ["{h}.alias", "getattr({h}, 'alias')"], _REPLACE),
    Holder("Guarded({v})", _ATTRIBUTE, [*_SET, "{h}._value = {v}"]),
    Holder("having(threading.local(), {v})", _OWN[:-1], _SET_OWN),
    Holder("having(lambda: 0, {v})", _OWN, _REPLACE),
    Holder("having(torch.nn.Module(), {v})", _ATTRIBUTE, _SET),
    Holder("having(torch.zeros(1), {v})", _OWN, _SET_OWN),
    Holder("having(torch.zeros(1, device='weft'), {v})", _OWN, _SET_OWN),
    Holder("type('Class', (), dict(value={v}))", [*_ATTRIBUTE, "{h}().value"], _SET),
    Holder(
        "inheriting({v})",
        _ATTRIBUTE,
        [
            *_SET,
            "type({h}).value = {v}",
            "type({h}).__base__.value = {v}",
            "{h}.__class__ = type(inheriting({v}))",
            "type({h}).__bases__ = type(inheriting({v})).__bases__",
        ],
    ),
    Holder("weakly({v}, weakref.proxy)", _ATTRIBUTE, _SET),
    Holder("weakly({v}, weakref.ref)", ["{h}().value"], ["{h}().value = {v}"]),
    Holder("dict(value={v})", [*_KEY, "{h}.setdefault('value', 0)"], _SET_KEY),
    Holder("collections.OrderedDict(value={v})", _KEY, _SET_KEY),
    Holder("collections.defaultdict(int, value={v})", _KEY, _SET_KEY),
    Holder("collections.UserDict(value={v})", _KEY, [*_SET_KEY, "{h}.data = dict(value={v})"]),
    Holder("Options(value={v})", [*_KEY, *_ATTRIBUTE], [*_SET_KEY, *_SET]),
    Holder(
        "collections.ChainMap(dict(), dict(value={v}))",
        _KEY,
        ["{h}['value'] = {v}", "{h}.maps[1]['value'] = {v}", "{h}.maps.insert(0, dict(value={v}))"],
    ),
    Holder(
        "(lambda table: (table, types.MappingProxyType(table)))(dict(value={v}))",
        [read.replace("{h}", "{h}[1]") for read in _KEY],
        ["{h}[0]['value'] = {v}"],
    ),
    Holder(
        "(lambda table: (table, table.values()))(dict(value={v}))",
        ["list({h}[1])[0]", "looped({h}[1])", "unpacked({h}[1])"],
        ["{h}[0]['value'] = {v}"],
    ),
    Holder(
        "(lambda table: (table, table.get))(dict(value={v}))",
        ["{h}[1]('value')", "next(map({h}[1], ['value']))"],
        ["{h}[0]['value'] = {v}"],
    ),
    Holder("[{v}]", _LIST, [*_SET_FIRST, "{h}[:] = [{v}]"]),
    Holder("Stack([{v}])", _LIST, _SET_FIRST),
    Holder("collections.UserList([{v}])", _LIST, _SET_FIRST),
    Holder("collections.deque([{v}])", _FIRST, [*_SET_FIRST, "{h}.appendleft({v})"]),
    Holder("in_objects({v})", ["{h}[0]", "looped({h})", "{h}.tolist()[0]"], ["{h}[0] = {v}"]),
    Holder("in_queue({v})", ["{h}.queue[0]"], ["{h}.get(); {h}.put({v})"]),
    Holder("in_context({v})", ["{h}.get()"], ["{h}.set({v})"]),
    Holder(
        "closing_over({v})",
        ["{h}[0]()", "{h}[0].__closure__[0].cell_contents"],
        ["{h}[1]({v})", "{h}[0].__closure__[0].cell_contents = {v}"],
    ),
    Holder("with_default({v})", ["{h}()", "{h}.__defaults__[0]"], ["{h}.__defaults__ = ({v},)"]),
    Holder(
        "with_keyword_default({v})",
        ["{h}()"],
        ["{h}.__kwdefaults__['value'] = {v}", "{h}.__kwdefaults__ = dict(value={v})"],
    ),
    Holder(
        "with_globals({v})",
        ["{h}()", "{h}.__globals__['value']"],
        ["{h}.__globals__['value'] = {v}"],
    ),
    Holder(
        "functools.partial(named, value={v})",
        ["{h}()", "{h}.keywords['value']"],
        ["{h}.keywords['value'] = {v}"],
    ),
    Holder(
        "in_module({v})",
        ["__import__({h}).value", "importlib.import_module({h}).value", "sys.modules[{h}].value"],
        ["sys.modules[{h}].value = {v}", "sys.modules[{h}] = sys.modules[in_module({v})]"],
    ),
]

# These hold a number, and are innermost.
NUMBERS = [
    Holder(
        "np.array([{v}])", ["{h}[0]", "{h}.item()", "np.sum({h})", "sum({h})"], ["{h}[0] = {v}"]
    ),
    Holder(
        "torch.tensor({v})",
        ["{h}", "{h}.item()", "float({h})", "{h}.to('weft')", "torch.stack([{h}])[0]"],
        ["{h}.fill_({v})", "{h}.numpy()[...] = {v}", "{h}.data = torch.tensor({v})"],
    ),
    Holder(
        "torch.tensor({v}).to('weft')",
        ["{h}", "{h}.item()", "float({h} > 2.5)", "torch.stack([{h}])[0]"],
        ["{h}.fill_({v})", "{h}.data = torch.tensor({v}).to('weft')"],
    ),
    Holder("array.array('d', [{v}])", ["{h}[0]", "sum({h})", "looped({h})"], ["{h}[0] = {v}"]),
    Holder("bytearray([int({v})])", ["{h}[0]", "int.from_bytes({h})"], ["{h}[0] = int({v})"]),
    Holder(
        "{{{v}}}",
        ["max({h})", "looped({h})", "float(2.0 in {h})", "len({h} & {{2.0}})"],
        ["{h}.clear(); {h}.add({v})"],
    ),
    Holder(
        "[0] * int({v})",
        ["len({h})", "{h}.count(0)", "float({h} == [0, 0])", "len(str({h}))", 'len(f"{{{h}}}")'],
        ["{h}[:] = [0] * int({v})"],
    ),
    Holder(
        "[[{v}]]",
        [
            "np.sum({h})",
            "torch.tensor({h}).sum()",
            "torch.tensor({h}, device='weft')[0]",
            "json.loads(json.dumps({h}))[0][0]",
            "pickle.loads(pickle.dumps({h}))[0][0]",
            "copy.deepcopy({h})[0][0]",
            "math.fsum(sum({h}, []))",
        ],
        ["{h}[0][0] = {v}"],
    ),
    Holder(
        "collections.OrderedDict.fromkeys([{v}, 2.0, 3.0, 4.0])",
        ["looped({h})", "list({h})[0]"],
        ["{h}.move_to_end({v}, last=False)"],
    ),
    Holder(
        "Plain({v})",
        ["float('{{0.value}}'.format({h}))", "pickle.loads(pickle.dumps(vars({h})))['value']"],
        _SET,
    ),
    Holder("Settings(value={v})", ["{h}.model_dump()['value']"], _SET),
    Holder("Record({v})", ["dataclasses.asdict({h})['value']", "float({h} == Record(2.0))"], _SET),
    Holder(
        "Plain(0)",
        ["getattr({h}, 'extra', 1)", "float(hasattr({h}, 'extra'))", "len(vars({h}))"],
        ["{h}.extra = {v}"],
    ),
    Holder("returning({v})", ["{h}()"], ["{h}.__code__ = returning({v}).__code__"]),
    Holder("cached({v})", ["{h}()"], ["{h}.source[0] = {v}; {h}.cache_clear()"]),
    Holder(
        "in_environment({v})",
        ["float(os.environ[{h}])", "float(os.getenv({h}))"],
        ["os.environ[{h}] = str({v})"],
    ),
    Holder(
        "type('Number', (), dict(__float__=lambda self: {v}))()",
        ["float({h})", "math.sqrt({h})"],
        ["type({h}).__float__ = lambda self: {v}"],
    ),
]

# A function that is an attribute of a class would become a method.
CLASSES = ("type('Class'", "inheriting")
FUNCTIONS = ("with_", "returning", "cached", "having(lambda")
