"""A pretend accelerator: tensors that compute on the CPU, report another device, and follow CUDA's rules on mixing.

It finds a tensor or generator that is left on the wrong device. It says nothing of CUDA's rounding, speed or memory.
torch cannot unregister a device, so `register()` is for a process of its own.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "pretend"
aten = torch.ops.aten
PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot)
READS = (aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.nonzero, aten.equal)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


seen = SimpleNamespace(has_float64=True, reads=0)
"""Whether the device has float64, which Apple's GPUs lack, and how often the host has waited for one of its values."""


class WrongDevice(RuntimeError):
    """CUDA would refuse this operation."""


class DeviceTensor(torch.Tensor):
    """A tensor on the pretend device. Its values are in the CPU tensor `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        if host.dtype == torch.float64 and not seen.has_float64:
            raise WrongDevice("This device has no float64.")
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        with torch.inference_mode(host.is_inference()):
            tensor = cls._make_wrapper_subclass(cls, host.shape, device=torch.device(NAME, 0), **layout)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return run_on_host(operator, args, kwargs or {})

    def __repr__(self):
        return f"DeviceTensor({self.host})"

    def __format__(self, spec):
        return format(self.host, spec)

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def tolist(self):
        seen.reads += 1
        return self.host.tolist()

    def numpy(self, *, force=False):
        if not force:
            raise WrongDevice("numpy() needs a tensor on the CPU.")
        return self.host.numpy(force=True)


def is_pretend(device):
    return device is not None and torch.device(device).type == NAME


def check_devices(operator, args, tensors):
    """A CPU tensor may join others only as a scalar, as an index into them, or in a copy."""
    if operator.overloadpacket is aten.copy_:
        return
    if operator.overloadpacket in INDEXING and isinstance(args[0], DeviceTensor):
        tensors = tree_leaves(args[2:3])
    writes_to_host = operator._schema.is_mutable and type(args[0]) is torch.Tensor
    if writes_to_host or any(not isinstance(tensor, DeviceTensor) and tensor.ndim for tensor in tensors):
        raise WrongDevice(f"{operator} got tensors on the CPU and on the device.")


def check_kernel(operator, tensors, kwargs):
    """Two things that only the CPU has kernels for."""
    if operator.overloadpacket in PRODUCTS and not (tensors[0].is_floating_point() or tensors[0].is_complex()):
        raise WrongDevice(f"CUDA has no {operator} for {tensors[0].dtype}.")
    if operator.overloadpacket is aten.linalg_lstsq and kwargs.get("driver") not in (None, "gels"):
        raise WrongDevice("CUDA's lstsq has only the driver gels.")


def on_host(value):
    if type(value) is list:
        return [on_host(each) for each in value]
    if type(value) is torch.device:
        return torch.device("cpu")
    return value.host if type(value) is DeviceTensor else value


def run_on_host(operator, args, kwargs):
    leaves = [leaf for each in (*args, *kwargs.values()) for leaf in (each if type(each) is list else [each])]
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    wrappers = {id(tensor.host): tensor for tensor in tensors if isinstance(tensor, DeviceTensor)}
    ends_on_device = is_pretend(kwargs["device"]) if kwargs.get("device") else bool(wrappers)
    if not (wrappers or ends_on_device):
        return operator(*args, **kwargs)
    if wrappers:
        check_devices(operator, args, tensors)
        check_kernel(operator, tensors, kwargs)
    if any(isinstance(leaf, torch.Generator) for leaf in leaves):
        raise WrongDevice(f"{operator} got a CPU generator for a tensor on the device.")

    result = operator(*map(on_host, args), **{name: on_host(value) for name, value in kwargs.items()})
    if torch.Tag.inplace_view in operator.tags:  # Such as squeeze_, which must reshape the wrapper too.
        return return_and_correct_aliasing(operator, args, kwargs, DeviceTensor(result))
    if operator._schema.is_mutable:
        return tree_map_only(torch.Tensor, lambda host: wrappers.get(id(host), host), result)
    seen.reads += not ends_on_device or operator.overloadpacket in READS
    if not ends_on_device:
        return result
    return DeviceTensor(result) if torch.is_tensor(result) else tree_map_only(torch.Tensor, DeviceTensor, result)


class Operators(TorchDispatchMode):
    """Also catches the operators that get no tensor on the device, such as `zeros(device=...)`."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if torch.is_inference_mode_enabled():  # Otherwise autograd has split `to` and the like into plain operators.
            with self:
                if (result := operator.decompose(*args, **kwargs or {})) is not NotImplemented:
                    return result
        return run_on_host(operator, args, kwargs or {})


class PythonData(TorchFunctionMode):
    """torch turns numbers and lists into tensors out of the dispatcher's sight, so they start on the CPU here."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and is_pretend(kwargs.get("device")):
            if not (function is torch.as_tensor and torch.is_tensor(args[0])):
                return function(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        elif args and isinstance(tensor := args[0], DeviceTensor):
            if function is torch.lstm:  # Off the CPU, torch would call a fused kernel that the CPU lacks.
                check_devices(aten.lstm.input, args, [leaf for leaf in tree_leaves(args) if torch.is_tensor(leaf)])
                results = function(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args))
                return tuple(result.to(tensor.device) for result in results)
            if function is torch.Tensor.new_tensor:
                return tensor.host.new_tensor(*args[1:], **kwargs).to(tensor.device)
            if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
                parts = args[1] if isinstance(args[1], tuple) else (args[1],)
                index = tuple(torch.tensor(part or torch.arange(0)) if type(part) is list else part for part in parts)
                values = (v if torch.is_tensor(v) else tensor.host.new_tensor(v).to(tensor.device) for v in args[2:])
                args = (tensor, index, *values)
        return function(*args, **kwargs)


def register():
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME)
    getattr(torch, NAME).get_amp_supported_dtype = lambda: [torch.bfloat16]
    getattr(torch, NAME).get_rng_state = lambda device: torch.get_rng_state()
    getattr(torch, NAME).set_rng_state = lambda state, device: torch.set_rng_state(state)
    torch.autograd.set_multithreading_enabled(False)


@contextmanager
def using(device):
    """Code that makes tensors on the pretend device must run inside this. It slows every operator down."""
    with ExitStack() as stack:
        if is_pretend(device):
            stack.enter_context(PythonData())
            stack.enter_context(Operators())
        yield
