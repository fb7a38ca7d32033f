"""The base of every op's config."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

from pydantic import PrivateAttr

from dispatcher.core.contract.lenient import LenientModel

T = TypeVar("T")
ConfigT = TypeVar("ConfigT", bound="OpConfig")
_TRACES = "dispatcher.traces"


class OpConfig(LenientModel):
    """Frozen, and closed to unknown fields. A subclass narrows `op` to a literal: its op's name.

    Field names, and the values of `Literal` fields, are read in any letter case and in the usual spellings.
    """

    op: str
    target: str | None = None
    """Where host arrays run, unless `setup_dispatcher` is given a target."""

    _traces: dict[str, tuple[object, Any]] = PrivateAttr(default_factory=dict)
    """By field: its function, and that function's trace. Copies keep them, and equality compares them."""

    def model_post_init(self, context: Any, /) -> None:
        if isinstance(context, Mapping):
            self._traces.update(context.get(_TRACES, ()))

    def _traced(self, field: str, function: Callable[..., Any], trace: Callable[[Any], T]) -> T:
        """The field's function as it was when the config was made, whatever its captured values are now."""
        known = (self.__pydantic_private__ or {})["_traces"].get(field)  # The attribute takes 2 us.
        if known is None or known[0] is not function:
            known = function, trace(function)
            self._traces = self._traces | {field: known}  # A shallow copy shares the old dict.
        traced: T = known[1]
        return traced

    def _related(self, config_type: type[ConfigT], fields: Mapping[str, Any]) -> ConfigT:
        """Another op's config, in which this one's functions keep their traces."""
        return config_type.model_validate(fields, context={_TRACES: self._traces})

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        # With no memo, a callable object would get one copy in its field and another beside its trace.
        return super().__deepcopy__({} if memo is None else memo)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """As pydantic's, but the changed config is validated, and its defaults are derived anew.

        Only the functions in `update` are traced again.
        """
        copied = super().model_copy(deep=deep)
        if not update:
            return copied
        given = {name: value for name, value in copied if name in self.model_fields_set} | dict(update)
        aliases = {name: field.alias for name, field in type(self).model_fields.items()}
        fields = {aliases.get(name) or name: value for name, value in given.items()}
        kept = {name: known for name, known in copied._traces.items() if name not in update}
        return self.model_validate(fields, context={_TRACES: kept})
