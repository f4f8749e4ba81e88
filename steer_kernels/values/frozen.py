"""A read-only dict for the fields of frozen dataclasses."""

from typing import Any, NoReturn


class FrozenDict[K, V](dict[K, V]):
    """A dict that rejects mutation. Unlike `MappingProxyType`, it supports pickle, deepcopy and JSON."""

    __slots__ = ()

    def _reject_mutation(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("this mapping is read-only; create a modified object with dataclasses.replace")

    __setitem__ = __delitem__ = __ior__ = _reject_mutation
    clear = pop = popitem = setdefault = update = _reject_mutation

    def __reduce__(self) -> tuple[type, tuple[dict[K, V]]]:
        return type(self), (dict(self),)
