"""One module under FSDP2. This file alone reaches into FSDP2's private parts."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from common.errors import Failure, Refusal
from common.sharding.casts import Casts
from common.step.batches import map_tensors
from common.torch_internals import in_backward, outside_graphs, require_parts
from common.walking import reachable

# The methods of FSDP2's parameter group that a Block stands in for.
_REPLACED = (
    *("pre_backward", "post_backward", "_register_post_backward_hook"),
    *("_to_sharded", "_to_unsharded", "wait_for_unshard"),
)


def tensors_in(held: object) -> list[Tensor]:
    return [found for _, found in reachable({"": held}, 4) if isinstance(found, Tensor)]


class Group(Protocol):
    """What a block needs of the ranks that hold its other slices."""

    def add(self, block: "Block") -> int: ...
    def wanted_of(self, block: "Block", gradients: Mapping[int, Tensor]) -> list[int]: ...
    def gather(self, block: "Block", own: Tensor, whole: Tensor) -> None: ...
    def scatter(self, block: "Block", places: list[int], rows: Tensor) -> None: ...


class Block:
    """The parameters that are gathered, and whose gradients are scattered, together."""

    def __init__(self, module: Any, name: str, collectives: Group) -> None:
        self.module = module
        self.name = name
        self.collectives = collectives
        self.number = collectives.add(self)
        self._group = group = module._get_fsdp_state()._fsdp_param_group
        require_parts("FSDP2", group, *_REPLACED, "fsdp_params", "finalize_backward", "is_sharded")
        require_parts("FSDP2", module._get_fsdp_state(), "_state_ctx", "_pre_backward")
        self._sending: list[int] = []
        self._is_watched = False
        self._versions = _writes_to(self.parameters)
        self._casts = Casts()
        self._versions_of_wholes: int | None = None
        module.register_forward_hook(self._after_forward, prepend=True)
        module.set_custom_all_gather(_Gathering(self))
        module.set_custom_reduce_scatter(_Scattering(self))
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        self._own = {name: getattr(group, name) for name in _REPLACED}
        for name in _REPLACED:
            setattr(group, name, getattr(self, name))

    @staticmethod
    def has_parameters(module: Any) -> bool:
        require_parts("FSDP2", module, "_get_fsdp_state", "set_custom_all_gather")
        require_parts("FSDP2", module._get_fsdp_state(), "_fsdp_param_group")
        return module._get_fsdp_state()._fsdp_param_group is not None

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [held.sharded_param for held in self._group.fsdp_params]

    @property
    def slices(self) -> list[Tensor]:
        """This rank's rows of each parameter: flat, and padded to the size of every rank's."""
        return [held._sharded_param_data for held in self._group.fsdp_params]

    def begin_micro_batch(self) -> None:
        self._is_watched = False

    def note_agreement(self) -> None:
        """All ranks of the group are at the same place in the program."""
        self._versions = _writes_to(self.parameters)

    def changes(self) -> int:
        """How often this rank has written to the weights since the last agreement."""
        return _writes_to(self.parameters) - self._versions

    def reset(self) -> None:
        """After an error in a forward pass."""
        state = self.module._get_fsdp_state()
        state._training_state = self._group._training_state = type(state._training_state).IDLE
        state._state_ctx.iter_forward_root = self._group._all_gather_result = None
        self.module.reshard()

    def pre_backward(self, *arguments: Any) -> None:
        if torch.is_grad_enabled():
            raise Refusal(
                f"A second derivative (create_graph=True) goes through {self.name}, which is "
                "sharded. FSDP2 cannot differentiate twice, as R1 and other gradient penalties do.",
                "Leave that network unsharded, or the penalty out.",
            )
        self._own["pre_backward"](*arguments)
        torch.autograd.Variable._execution_engine.queue_callback(self.send_late_gradients)

    def send_late_gradients(self) -> None:
        """Those that come by a way older than the block's input, such as a cast that autocast has
        kept from an earlier pass. FSDP2 would add them to the next micro-batch's.
        """
        group, state = self._group, self._group._training_state
        if state.name != "PRE_BACKWARD" and any(
            p.grad is not None for p in self._wholes().values()
        ):
            self.post_backward()
            group.finalize_backward()
            group._training_state = state

    def post_backward(self, *_: Any) -> None:
        """FSDP2 scatters the gradients that the phase wants, but the phase keeps their sum."""
        self._is_watched, wholes = False, self._wholes()
        found = {place: p.grad for place, p in wholes.items() if p.grad is not None}
        self._sending = self.collectives.wanted_of(self, found)
        for place in found.keys() - self._sending:
            wholes[place].grad = None
        del found
        self._own["post_backward"]()
        parameters = self.parameters
        for place in self._sending:
            parameters[place].grad = None

    def wait_for_unshard(self) -> None:
        """The whole weights are made once, and must not become inference tensors then."""
        has_grad = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(has_grad):
            self._own["wait_for_unshard"]()

    def _register_post_backward_hook(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """FSDP2 would pass the inputs through a node of its own, which changes the order in which
        their gradients add up. Autograd goes from the newest node to the oldest, so the block is
        done when any input's turn comes.
        """
        if in_backward():  # Under a reentrant checkpoint the inputs have no history.
            return self._own["_register_post_backward_hook"](args, kwargs)

        def watch(tensor: Tensor) -> Tensor:
            if tensor.grad_fn:
                tensor.register_hook(self._end_backward)
            return tensor

        if torch.is_grad_enabled() and not self._is_watched:
            self._is_watched = True
            map_tensors(watch, (args, kwargs))
        return args, kwargs

    @outside_graphs
    def _after_forward(self, _module: nn.Module, _inputs: Any, output: Any) -> None:
        wholes = self._wholes().values()
        if self._versions_of_wholes not in (None, _writes_to(wholes)):
            raise Failure(
                f"{self.name} changes its own weights in forward(), which is lost when sharded.",
                "Change them after the optimiser's step instead.",
            )
        results = [output] if isinstance(output, Tensor) else tensors_in(output)
        weights = {id(p) for p in wholes}
        if any(id(result) in weights or id(result._base) in weights for result in results):
            raise Failure(
                f"{self.name} returns one of its weights, which is whole only while it runs.",
                "Return a .clone() of it.",
            )
        # FSDP2 does not look into objects such as a Distribution, and would crash on the way back.
        if not isinstance(output, Tensor) and self._group._training_state.name == "FORWARD":
            for result in (result for result in results if result.grad_fn):
                result.register_hook(self.module._get_fsdp_state()._pre_backward)

    def _end_backward(self, _gradient: Tensor) -> None:
        if self._group._training_state.name == "PRE_BACKWARD":
            self.post_backward()

    def _to_sharded(self) -> None:
        if not self._group.is_sharded:
            self._casts.free(list(self._wholes().values()))
        self._own["_to_sharded"]()

    def _to_unsharded(self) -> None:
        self._own["_to_unsharded"]()
        self._casts.refill()
        self._versions_of_wholes = _writes_to(self._wholes().values())

    def _wholes(self) -> dict[int, nn.Parameter]:
        held = enumerate(self._group.fsdp_params)
        return {n: p._unsharded_param for n, p in held if hasattr(p, "_unsharded_param")}


def _writes_to(tensors: Iterable[Tensor]) -> int:
    return sum(tensor._version for tensor in tensors)


class _Collective:
    """What FSDP2 takes in place of one of its own."""

    def __init__(self, block: Block) -> None:
        self.block = block

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _Gathering(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self.block.collectives.gather(self.block, input_tensor, output_tensor)


class _Scattering(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self.block.collectives.scatter(self.block, self.block._sending, input_tensor)
