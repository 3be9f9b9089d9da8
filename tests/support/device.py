"""A stand-in for a GPU: it computes on the CPU, but refuses what CUDA would refuse.

Its tensors claim to be on torch's "meta" device. They have no NumPy view, and do not mix with CPU
tensors, except single numbers and indices.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
aten = torch.ops.aten
MAY_MIX = (
    aten.index.Tensor,
    aten.index_put_.default,
    aten._index_put_impl_.default,
    aten.copy_.default,
)


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        tensor = cls._make_wrapper_subclass(
            cls,
            values.shape,
            values.stride(),
            values.storage_offset(),
            dtype=values.dtype,
            device=DEVICE,
        )
        tensor.held = values
        return tensor

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, function, _, args=(), kwargs=None):
        raise RuntimeError(f"{function} ran outside PretendedDevice")


class PretendedDevice(TorchDispatchMode):
    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [v for v in tree_leaves((args, kwargs)) if isinstance(v, torch.Tensor)]
        there = any(isinstance(v, Elsewhere) for v in tensors)
        if there and function not in MAY_MIX and any(v.is_cpu and v.ndim for v in tensors):
            raise RuntimeError(f"{function} got tensors from two devices")
        if function in MAY_MIX[:3] and there and args[0].is_cpu:
            raise RuntimeError("a CPU tensor was indexed from the device")
        if kwargs.get("device") is not None:
            there, kwargs["device"] = kwargs["device"] == DEVICE, torch.device("cpu")
        plain_args, plain_kwargs = tree_map_only(Elsewhere, lambda v: v.held, (args, kwargs))
        result = function(*plain_args, **plain_kwargs)
        if not there:
            return result
        wrapped = tree_map_only(torch.Tensor, Elsewhere, result)
        return return_and_correct_aliasing(function, args, kwargs, wrapped)
