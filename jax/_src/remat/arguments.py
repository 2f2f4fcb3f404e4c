# Copyright 2026 The JAX Authors.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     https://www.apache.org/licenses/LICENSE-2.0
#
# Unless required by applicable law or agreed to in writing, software
# distributed under the License is distributed on an "AS IS" BASIS,
# WITHOUT WARRANTIES OR CONDITIONS OF ANY KIND, either express or implied.
# See the License for the specific language governing permissions and
# limitations under the License.

"""Which arguments of a call ``jax.checkpoint``'s options refer to."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
import inspect
from inspect import Parameter
from typing import Any, NamedTuple

from jax._src import api_util
from jax._src import traceback_util

traceback_util.register_exclusion(__file__)

ArgNums = int | Iterable[int] | None
ArgNames = str | Iterable[str] | None

_POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
_VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


class Selection(NamedTuple):
  """Some arguments, by position and by keyword."""
  nums: tuple[int, ...] = ()
  names: tuple[str, ...] = ()


def parse(option: str, argnums: ArgNums, argnames: ArgNames) -> Selection:
  """Checks the types of ``<option>_argnums`` and ``<option>_argnames``."""
  try:
    nums = () if argnums is None else api_util._ensure_index_tuple(argnums)
    # A bool is an int, but here it is far more likely to be meant as a mask.
    items = argnums if isinstance(argnums, Sequence) else [argnums]
    if bool in map(type, items):
      raise TypeError
  except TypeError:
    raise TypeError(
        f"the `{option}_argnums` argument to `jax.checkpoint` must be an int "
        f"or ints, but got {argnums!r}. Names go in `{option}_argnames`."
    ) from None
  try:
    names = () if argnames is None else api_util._ensure_str_tuple(argnames)
  except TypeError:
    raise TypeError(
        f"the `{option}_argnames` argument to `jax.checkpoint` must be a "
        f"string or strings, but got {argnames!r}. Positions go in "
        f"`{option}_argnums`.") from None
  return Selection(nums, names)


class Selector:
  """Finds the arguments that an option asks for, however a call passes them."""

  def __init__(self, fun: Callable, option: str, wanted: Selection) -> None:
    self._fun, self._option, self._wanted = fun, option, wanted
    self._resolve = partial(api_util.resolve_argnums, fun, option=option,
                            fun_kind="Checkpointed function")
    self._by_call: dict[tuple[int, tuple[str, ...]], Selection] = {}
    # What a wrapper advertises can be wrong, so only its own signature can rule
    # an option out before there is a call to look at.
    if any(wanted):
      self._own = api_util.fun_signature(fun, follow_wrapped=False)
      self._resolve(self._own, None, None, *wanted)

  def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Selection:
    if not any(self._wanted):
      return self._wanted
    call = len(args), tuple(kwargs)
    if call not in self._by_call:
      self._by_call[call] = self._select(*call)
    return self._by_call[call]

  def _select(self, num_args: int, keywords: tuple[str, ...]) -> Selection:
    wanted = self._wanted
    nums = {i % num_args for i in wanted.nums if -num_args <= i < num_args}
    names = set(wanted.names)
    # The rest were passed the other way, or not at all.
    other_nums = [i for i in wanted.nums if not -num_args <= i < num_args]
    other_names = [name for name in wanted.names if name not in keywords]
    if other_nums or other_names:
      signature = _call_signature(self._fun, self._own, num_args, keywords)
      parameters = signature.parameters.values() if signature else ()
      given = [*range(num_args),
               *(i for i, p in enumerate(parameters) if p.name in keywords
                 and p.kind is Parameter.POSITIONAL_OR_KEYWORD)]
      if bad := [i for i in other_nums if i < -len(given) or not signature]:
        raise ValueError(
            f"Checkpointed function has {self._option}_argnums={wanted.nums}, "
            f"but {bad[0]} is out of range for the {len(given)} arguments "
            "that it was given.")
      other_nums = [given[i] if i < 0 else i for i in other_nums]
      names.update(self._resolve(signature, None, None, other_nums, None)[3])
      nums.update(self._resolve(signature, None, None, None, other_names)[2])
    return Selection(tuple(i for i in sorted(nums) if i < num_args),
                     tuple(sorted(names.intersection(keywords))))


def _call_signature(fun: Callable, own: inspect.Signature | None, num_args: int,
                    keywords: Sequence[str]) -> inspect.Signature | None:
  """``own``, with a wrapper's variadics replaced by what they reach."""
  wrapped = api_util.fun_signature(fun)
  if own is None or wrapped is None:
    return own or wrapped
  kinds = {p.kind for p in own.parameters.values()}
  named = [p for p in own.parameters.values() if p.kind not in _VARIADIC]
  reached = list(wrapped.parameters.values())
  if Parameter.VAR_POSITIONAL not in kinds:
    reached = [p.replace(kind=Parameter.KEYWORD_ONLY)
               if p.kind is Parameter.POSITIONAL_OR_KEYWORD else p
               for p in reached
               if p.kind is not Parameter.POSITIONAL_ONLY
               and p.kind is not Parameter.VAR_POSITIONAL
               and Parameter.VAR_KEYWORD in kinds]
  elif _accepts(wrapped, num_args, set(keywords) - set(own.parameters)):
    # The wrapper's leading parameters are the wrapped function's, not extras.
    leading = sum(p.kind in _POSITIONAL for p in named)
    reached = [p for i, p in enumerate(reached)
               if i >= leading or p.kind not in _POSITIONAL]
  names = {p.name for p in named}
  merged = named + [p for p in reached if p.name not in names]
  return inspect.Signature([p.replace(default=Parameter.empty)
                            for p in sorted(merged, key=lambda p: p.kind)])


def _accepts(signature: inspect.Signature, num_args: int,
             keywords: set[str]) -> bool:
  try:
    signature.bind_partial(
        *range(num_args), **dict.fromkeys(keywords & set(signature.parameters)))
  except TypeError:
    return False
  return True


def describe(fun: Callable, args: Sequence[Any], kwargs: dict[str, Any],
             selection: Selection) -> str:
  """Lists a call's arguments with their positions, marking the static ones."""
  own = api_util.fun_signature(fun, follow_wrapped=False)
  signature = _call_signature(fun, own, len(args), tuple(kwargs))
  parameters = signature.parameters.values() if signature else ()
  names = dict(enumerate(p.name for p in parameters if p.kind in _POSITIONAL))
  rows = [(f"position {i}" + (f" ({names[i]})" if i in names else ""), x,
           i in selection.nums) for i, x in enumerate(args)]
  rows += [(f"keyword {k}", x, k in selection.names) for k, x in kwargs.items()]
  return "\n".join(
      f"  {where}: {'static' if static else 'traced'}, {type(x).__name__}"
      for where, x, static in rows)
