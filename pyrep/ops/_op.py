"""What makes a kernel behave like a built-in op. Subclass `Op`, and all of this follows.

A call takes one of four routes:
- Plain eager calls go straight to the kernel, since the dispatcher would cost more than a small loss does.
- Compilers, tracers, profilers and tensor modes see the registered op, `torch.ops.pyrep.<name>`.
- `torch.func.grad` and `vjp` run the kernels through a Function that they can transform.
- The reference runs under `vmap` and forward-mode AD, for wrapper subclasses such as DTensor, and on devices
  with no kernel. `torch.compile` gets it for small calls on the CPU. It also gives every derivative past the first.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, get_interpreter_stack
from torch._compile import _disable_dynamo
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import Function, forward_ad

from pyrep.ops import _backend
from pyrep.ops._checks import check_storage
from pyrep.ops._last_step import Step, heard_steps
from pyrep.ops._repeated_op import RepeatedOp

Tensors = Sequence[Tensor | None]
Options = tuple[Any, ...]

library = torch.library.Library("pyrep", "DEF")
KERNELS: dict[Any, Callable[..., Any]] = {}
"""What each registered op runs on plain tensors, for callers that need no dispatcher."""

INLINED_WORK = 2**22
"""Below this `saved_work`, calling out of a compiled graph takes longer than the kernel saves."""

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter, type(None)))
_Keys = torch._C.DispatchKey
_ORDINARY_KEYS = torch._C.DispatchKeySet(_Keys.BackendSelect).add(_Keys.ADInplaceOrView).raw_repr()


def untraced() -> bool:
    """True when no mode, transform or tracer is waiting to see ops go by."""
    return not torch._C._dispatch_tls_local_include_set().raw_repr() & ~_ORDINARY_KEYS and forward_ad._current_level < 0


def unobserved() -> bool:
    """`untraced`, and no profiler either."""
    return untraced() and not torch._C._autograd._profiler_enabled()


def named_range(name: str) -> AbstractContextManager[Any]:
    """Shows a profiler the kernels that go round the dispatcher."""
    return torch.profiler.record_function(name) if torch._C._autograd._profiler_enabled() else nullcontext()


def is_wrapper(tensor: Tensor | None) -> bool:
    """Whether this is a subclass, such as DTensor, that only knows how to run torch's own ops."""
    if type(tensor) in _PLAIN_TYPES or isinstance(tensor, (FakeTensor, FunctionalTensor)):
        return False
    return hasattr(tensor, "__tensor_flatten__") or torch._C._dispatch_keys(tensor).has(_Keys.Python)  # type: ignore[arg-type]


def dense(tensor: Tensor) -> Tensor:
    """The tensor's values, contiguous and really in memory."""
    if tensor.is_neg() or tensor._is_zerotensor():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    if not tensor.is_contiguous():  # it may have been freed since forward, and torch's copy would not notice
        check_storage("a tensor", tensor)
    return tensor.contiguous()


def _all_dense(tensors: Tensors) -> Tensors:
    return tensors if _backend.native.all_ready(tensors) else [t if t is None else dense(t) for t in tensors]


def _all_plain(tensors: Tensors) -> bool:
    return _PLAIN_TYPES.issuperset(map(type, tensors))


def _wants_grad(tensors: Tensors) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)


def will_backward(tensors: Tensors) -> bool:
    """`_wants_grad`, which Dynamo can trace too."""
    if not torch.compiler.is_compiling():
        return _wants_grad(tensors)
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _needs_reference(tensors: Tensors) -> bool:
    return (
        forward_ad._current_level >= 0
        or any(level.key() != TransformType.Grad for level in get_interpreter_stack() or ())
        or any(t is not None and (is_wrapper(t) or torch._C._functorch.is_legacy_batchedtensor(t)) for t in tensors)
    )


class Op(ABC):
    """A function of optional tensors and plain options. The first tensor sets the device."""

    name: str
    options_schema: str
    differentiable = True

    @abstractmethod
    def reference(self, tensors: Any, *options: Any) -> Tensor:
        """The result, in plain PyTorch."""

    @abstractmethod
    def allocate(self, tensors: Any, *options: Any) -> list[Tensor]:
        """The result, then whatever forward keeps for backward, all still empty. `size=` is parsed soonest."""

    def saved_work(self, tensors: Any, *options: Any) -> int:
        """Roughly how much more the compiled reference does than the kernel, in multiply-adds."""
        return INLINED_WORK

    @abstractmethod
    def forward(self, kernels: Any, context: int, tensors: Any, outputs: list[Tensor], *options: Any) -> None:
        """Fills what `allocate` gave."""

    def backward(
        self, kernels: Any, context: int, grad: Tensor, tensors: Any, kept: Any, grads: Any, *options: Any
    ) -> None:
        """Fills `grads`, which has None for each tensor whose gradient is not wanted."""
        raise NotImplementedError(f"{self.name} has no gradient")

    def __init__(self) -> None:
        # Subclasses only to put the op's name on grad_fn.
        title = self.name.title().replace("_", "")
        # Function.apply only adds checks for transforms, which the eager route has ruled out.
        self._apply_eagerly = super(Function, type(title, (_Eager,), {})).apply  # type: ignore[misc]
        self._traced: Any = type(title, (_Traced,), {})
        options = f", {self.options_schema}" if self.options_schema else ""
        self.registered = self._register(
            self.name,
            f"Tensor?[] tensors{options}",
            lambda tensors, *options: self.run(tensors, options),
            self.allocate,
        )
        self.registered_backward = self._register(
            f"{self.name}_backward",
            f"Tensor grad, Tensor?[] tensors, Tensor[] kept, bool[] needs{options}",
            lambda grad, tensors, kept, needs, *options: _present(
                self.run_backward(dense(grad), tensors, kept, needs, options)
            ),
            lambda grad, tensors, kept, needs, *options: [t.new_empty(t.shape) for t in compress(tensors, needs)],
        )
        self._run_undisturbed = _disable_dynamo(lambda tensors, options: self.run(tensors, options))
        library.impl(self.name, self._autograd_kernel, "Autograd")

    @staticmethod
    def _register(name: str, arguments: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
        library.define(f"{name}({arguments}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
        for device in ("CPU", "CUDA"):
            library.impl(name, _disable_dynamo(kernel), device)
        torch.library.register_fake(f"pyrep::{name}", fake, lib=library)
        registered = getattr(torch.ops.pyrep, name).default
        KERNELS[registered] = kernel
        return registered

    def __call__(self, tensors: Any, *options: Any) -> Tensor:
        if not _backend.has_kernel(tensors[0]):
            return self.reference(tensors, *options)
        if torch.compiler.is_compiling():
            if self._compiles_reference(tensors, options):
                return self.reference(tensors, *options)
        elif unobserved() and _all_plain(tensors) and not tensors[0].is_meta:
            if self.differentiable and _wants_grad(tensors):
                result = self._apply_eagerly(self, options, *tensors)
                if (steps := heard_steps.get()) is not None:
                    steps.append(Step(partial(self._apply_eagerly, RepeatedOp(self), options), tensors, result))
                return result
            return self.run(tensors, options)[0]
        elif _needs_reference(tensors):
            return self.reference(tensors, *options)
        elif self.differentiable and torch._C._are_functorch_transforms_active():
            return self._traced.apply(self, options, *tensors)[0]
        return self.registered(list(tensors), *options)[0]

    def _compiles_reference(self, tensors: Any, options: Options) -> bool:
        from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

        if torch._C._are_functorch_transforms_active() or any(hasattr(t, "__tensor_flatten__") for t in tensors):
            return True
        may_inline = tensors[0].is_cpu and not torch.compiler.is_exporting()
        return may_inline and statically_known_true(self.saved_work(tensors, *options) < INLINED_WORK)

    def _autograd_kernel(self, tensors: Any, *options: Any) -> Sequence[Tensor]:
        if self.differentiable and (_wants_grad(tensors) or forward_ad._current_level >= 0):
            return self._traced.apply(self, options, *tensors)
        if untraced() and _all_plain(tensors) and tensors[0].is_cpu:  # as in a compiled graph
            return self._run_undisturbed(tensors, options)
        with torch._C._AutoDispatchBelowAutograd():
            return self.registered(tensors, *options)

    def run(self, tensors: Any, options: Options) -> list[Tensor]:
        kernels, context = _backend.kernels_for(tensors[0])
        tensors = _all_dense(tensors)
        outputs = self.allocate(tensors, *options)
        self.forward(kernels, context, tensors, outputs, *options)
        return outputs

    def run_backward(self, grad: Tensor, tensors: Any, kept: Any, needs: Sequence[bool], options: Options) -> Tensors:
        """`grad` is dense."""
        kernels, context = _backend.kernels_for(tensors[0])
        tensors = _all_dense(tensors)
        grads = [torch.empty_like(tensor) if needs[i] else None for i, tensor in enumerate(tensors)]
        self.backward(kernels, context, grad, tensors, [t.contiguous() for t in kept], grads, *options)
        return grads

    def reference_backward(self, grad: Tensor, tensors: Tensors, needs: Sequence[bool], options: Options) -> Any:
        """The wanted gradients, in a form that can be differentiated and transformed again."""
        with torch._C._DisableAutocast():
            return _pull_back(lambda *values: self.reference(values, *options), tensors, needs, grad)


def _present(tensors: Tensors) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _spread(values: Sequence[Tensor], places: Sequence[bool], others: Tensors | None = None) -> Tensors:
    """Puts `values` in the true places, and `others` or None in the rest."""
    remaining = iter(values)
    return [next(remaining) if place else others[i] if others else None for i, place in enumerate(places)]


def _pull_back(function: Callable[..., Any], tensors: Tensors, needs: Sequence[bool], grad: Any) -> Any:
    wanted = compress(tensors, needs)
    return torch.func.vjp(lambda *values: function(*_spread(values, needs, tensors)), *wanted)[1](grad)


def _remember(ctx: Any, op: Op, options: Options, tensors: Tensors, kept: Sequence[Tensor]) -> None:
    ctx.op, ctx.options = op, options
    ctx.save_for_backward(*tensors, *kept)


def _backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    op, options, needs, saved = ctx.op, ctx.options, ctx.needs_input_grad[2:], ctx.saved_tensors
    tensors, kept = saved[: len(needs)], saved[len(needs) :]
    if grad is None:
        grads = _spread([], [False] * len(needs))
    elif not torch.is_grad_enabled() and unobserved() and _all_plain((grad, *saved)) and _is_real(grad):
        grads = op.run_backward(dense(grad), tensors, kept, needs, options)
    elif _needs_reference([grad]):
        grads = _spread(op.reference_backward(grad, tensors, needs, options), needs)
    else:
        grads = _spread(_Gradients.apply(op, options, needs, grad, *saved), needs)
    return None, None, *grads


def _is_real(grad: Tensor) -> bool:
    return not grad.is_meta and not torch._C._functorch.is_legacy_batchedtensor(grad)


class _Eager(Function):
    """Has no `setup_context`, which would slow every call."""

    @staticmethod
    def forward(ctx: Any, op: Op, options: Options, *tensors: Tensor | None) -> Tensor:
        result, *kept = op.run(tensors, options)
        _remember(ctx, op, options, tensors, kept)
        return result

    backward = staticmethod(_backward)


class _Traced(Function):
    @staticmethod
    def forward(op: Op, options: Options, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(op.registered(list(tensors), *options))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        op, options, *tensors = inputs
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        _remember(ctx, op, options, tensors, output[1:])

    backward = staticmethod(_backward)


class _Gradients(Function):
    """The native backward as a function of its own, whose derivative is the reference's."""

    @staticmethod
    def forward(op: Op, options: Options, needs: Sequence[bool], grad: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        tensors, kept = list(saved[: len(needs)]), list(saved[len(needs) :])
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(op.registered_backward(grad, tensors, kept, list(needs), *options))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.op, ctx.options, ctx.needs, *tensors = inputs
        ctx.save_for_backward(*tensors[: 1 + len(ctx.needs)])

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        def first_order(grad: Tensor, *tensors: Tensor | None) -> Any:
            return ctx.op.reference_backward(grad, tensors, ctx.needs, ctx.options)

        saved = ctx.saved_tensors
        grads = _pull_back(first_order, saved, ctx.needs_input_grad[3 : 3 + len(saved)], outer)
        return tuple(_spread(grads, ctx.needs_input_grad))
