"""Takes a cache of transformers apart into plain containers, and builds one from them.

Each `generate()` makes a new cache, so a replay is given its contents and not the object.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch_weft.replay.nests import is_device_tensor


class Shell(NamedTuple):
    """A cache, or one of its layers."""

    kind: type
    fields: dict[str, object]


def _is_part(value: object) -> bool:
    return hasattr(type(value), "reorder_cache")


def opened(value: Any, replaced: Mapping[int, Shell], is_cache: bool = True) -> object:
    """`replaced` has, by their ids, what is to stand for some of the layers."""
    kind = type(value)
    if kind is list or kind is tuple:
        return kind([opened(item, replaced, False) for item in value])
    if kind is dict:
        return {key: opened(item, replaced, False) for key, item in value.items()}
    if is_cache or _is_part(value):
        kind, fields = replaced.get(id(value)) or (kind, vars(value))
        return Shell(kind, {name: opened(item, replaced, False) for name, item in fields.items()})
    return value


def built(nest: Any) -> Any:
    """The inverse of `opened`. It shares only tensors and foreign objects with the original."""
    kind = type(nest)
    if kind is list or kind is tuple:
        return kind(map(built, nest))
    if kind is dict:
        return {key: built(item) for key, item in nest.items()}
    if kind is not Shell:
        return nest
    made: object = object.__new__(nest.kind)
    vars(made).update(built(nest.fields))
    return made


def slots(holder: Any) -> Iterator[tuple[Any, object]]:
    """The container and the key of each tensor in a cache, in the order that `opened` has them."""
    holder = holder if type(holder) in (list, tuple, dict) else vars(holder)
    for key, value in list(holder.items() if type(holder) is dict else enumerate(holder)):
        if is_device_tensor(value):
            yield holder, key
        elif type(value) in (list, tuple, dict) or _is_part(value):
            yield from slots(value)


def halves(cache: Any) -> tuple[Any, Any]:
    """Its part for the decoder's own tokens, and that for the encoder's, or None."""
    own = getattr(cache, "self_attention_cache", cache)
    return own, getattr(cache, "cross_attention_cache", None)


def layers_of(cache: object) -> list[Any]:
    return getattr(cache, "layers", [])
