"""The CPU's counterpart of a CUDA graph: an update's ops as one flat function, with no modules, checks or autograd."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pyrep.ops._op import KERNELS, named_range


class _Line(NamedTuple):
    code: str
    variables: list[str]
    """Those that it reads or sets."""


class Recording(TorchDispatchMode):
    """Runs a function once, and notes each op that it calls. Tensors that it did not make are used in place."""

    def __init__(self, function: Callable[[], dict[str, Tensor]]) -> None:
        super().__init__()
        self.reads_values = False
        self._lines: list[_Line] = []
        self._constants: dict[str, Any] = {}
        self._variables: dict[Any, tuple[str, Any]] = {}
        with self:
            self.outputs = function()
        used: list[str] = []
        items = ", ".join(f"{key!r}: {self._spelt(value, used)}" for key, value in self.outputs.items())
        self._lines.append(_Line(f"return {{{items}}}", used))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.lift_fresh.default:  # a new constant, which later ops may overwrite
            op = torch.ops.aten.clone.default
        kernel, kwargs = _kernel_of(op), kwargs or {}
        result = kernel(*args, **kwargs)
        self.reads_values |= torch.Tag.data_dependent_output in op.tags
        given, made = _memories((args, kwargs)), _memories(result)
        changes_values = op._schema.is_mutable and torch.Tag.inplace_view not in op.tags
        if changes_values or not made <= given:
            used: list[str] = []
            arguments = [self._spelt(value, used) for value in args]
            arguments += [f"{key}={self._spelt(value, used)}" for key, value in kwargs.items()]
            call = f"{self._spelt(kernel, used)}({', '.join(arguments)})"
            self._lines.append(_Line(f"{self._target(result, given, used)} = {call}", used))
        return result

    def _spelt(self, value: Any, used: list[str]) -> str:
        """However many views led to a tensor, it is at most one view of a variable."""
        if isinstance(value, Tensor) and (known := self._variables.get(_memory(value))):
            name, geometry = known
            used.append(name)
            return name if _geometry(value) == geometry else f"{name}.as_strided{_geometry(value)}"
        if isinstance(value, list | tuple):
            before, text = len(used), "".join(f"{self._spelt(item, used)}, " for item in value)
            if len(used) > before:
                return f"[{text}]"
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def _target(self, result: Any, given: set[Any], used: list[str]) -> str:
        if isinstance(result, list | tuple):
            return f"[{', '.join(self._target(item, given, used) for item in result)}]"
        if not isinstance(result, Tensor) or _memory(result) in given:
            return "_"
        used.append(name := f"v{len(self._variables)}")
        self._variables[_memory(result)] = name, _geometry(result)
        return name

    def matches(self, other: "Recording") -> bool:
        return self._lines == other._lines and _same([*self._constants.values()], [*other._constants.values()])

    def compiled(self) -> Callable[[], dict[str, Tensor]]:
        namespace = dict(self._constants)
        exec("def replay():\n" + "".join(f"    {line}\n" for line in self._body()), namespace)
        return torch.no_grad()(namespace["replay"])

    def _body(self) -> Iterator[str]:
        """Each tensor is freed after its last use, so that the next one gets memory that is still in cache."""
        last = {name: line for line in self._lines for name in line.variables}
        for line in self._lines:
            yield line.code
            yield from (f"del {name}" for name in dict.fromkeys(line.variables) if last[name] is line)


@cache
def _kernel_of(op: Any) -> Callable[..., Any]:
    """pyrep's own ops skip the dispatcher."""
    if op not in KERNELS:
        return op._op
    kernel, name = KERNELS[op], op.name()

    def named(*arguments: Any) -> Any:
        with named_range(name):
            return kernel(*arguments)

    return named


def _memory(tensor: Tensor) -> Any:
    """What a tensor shares with its plain views. It does not keep them alive."""
    return StorageWeakRef(tensor.untyped_storage()), tensor.dtype, tensor.is_neg(), tensor.is_conj()


def _memories(values: Any) -> set[Any]:
    return {_memory(value) for value in tree_leaves(values) if isinstance(value, Tensor)}


def _geometry(tensor: Tensor) -> Any:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return (_memory(a), _geometry(a)) == (_memory(b), _geometry(b))
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return type(a) is type(b) and (a == b or a != a)
