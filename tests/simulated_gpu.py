"""A pytest plugin whose fixture ``gpu`` stands in for a CUDA GPU where there is none.

Tensors stay on the CPU, and their storage is tagged as being on the GPU. They then report that
device, and operations that CUDA would refuse raise. bf16 runs through the CPU's autocast. This
finds misplaced tensors and wrong types. It says nothing of a real GPU's kernels, memory or speed.
"""

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
_MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "_parse_to"}
_INDEXING = {"__getitem__", "__setitem__"}


def is_tagged(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def tagged(result):
    for tensor in tensors_in(result):
        tensor.untyped_storage().on_gpu = True
    return result


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


class SimulatedGpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        if name == "__get__":
            return self.attribute(function, args[0])
        if name in ("to", "cpu", "cuda"):
            return self.move(name, *args, **kwargs)
        inputs = tensors_in((args, kwargs))
        on_gpu = any(map(is_tagged, inputs))
        if on_gpu and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy.")
        if name in _MAY_MIX:
            return function(*args, **kwargs)
        if kwargs.get("device") is not None:
            on_gpu = torch.device(kwargs["device"]).type == "cuda"
            if name == "as_tensor" and inputs:
                return self.move("to", *args, **kwargs)
            kwargs = kwargs | {"device": CPU} if on_gpu else kwargs
        elif name in _INDEXING and is_tagged(args[0]):
            pass  # A GPU's tensor takes indices and values from the CPU.
        elif on_gpu and any(tensor.ndim and not is_tagged(tensor) for tensor in inputs):
            raise RuntimeError(f"{name} expected all tensors to be on the same device.")
        result = function(*args, **kwargs)
        return tagged(result) if on_gpu else result

    def attribute(self, getter, tensor):
        value = getter(tensor)
        if not is_tagged(tensor):
            return value
        on_gpu = {"device": GPU, "is_cuda": True, "is_cpu": False}
        return on_gpu.get(getter.__self__.__name__, tagged(value))  # Such as its gradient.

    def move(self, name, tensor, *args, copy=False, **kwargs):
        device, dtype = torch.device(name) if name != "to" else None, None
        if name == "to":
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
            if args and isinstance(args[0], Tensor) and is_tagged(args[0]):
                device = GPU
        to_gpu = is_tagged(tensor) if device is None else device.type == "cuda"
        layout = kwargs.get("memory_format", torch.preserve_format)
        is_copy = copy or to_gpu != is_tagged(tensor)
        result = tensor.to(dtype or tensor.dtype, copy=is_copy, memory_format=layout)
        return tagged(result) if to_gpu else result


class CpuAutocast(torch.autocast):
    def __init__(self, device_type, *args, **kwargs):
        super().__init__("cpu", *args, **kwargs)


@pytest.fixture
def gpu(monkeypatch):
    """Make ``"cuda"`` work: the real GPU if there is one, and otherwise the simulation."""
    if torch.cuda.is_available():
        yield
        return
    generator = torch.Generator()
    stand_ins = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_90"],
        "get_device_capability": lambda device=None: (9, 0),
        "mem_get_info": lambda device=None: (80 << 30, 80 << 30),
        "memory_reserved": lambda device=None: 0,
        "memory_allocated": lambda device=None: 0,
        "is_current_stream_capturing": lambda: False,
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
        "default_generators": (generator,),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch, "autocast", CpuAutocast)
    with SimulatedGpu():
        yield
