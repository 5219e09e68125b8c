"""An accelerator that is only pretended, so that a CPU finds tensors on the wrong device and counts launches.

`install` changes torch for good, so it needs a process of its own. Tensors on "pretend:0" and "pretend:1" are
backed by the host's memory, and each operation checks their devices by CUDA's rules before the CPU runs it.
It reaches neither the branches for CUDA alone nor Triton.
"""

import os
from collections import Counter
from contextlib import nullcontext
from functools import cache, partial
from types import ModuleType

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
from transformers.integrations import hub_kernels

NAME = "pretend"
launches = Counter()
"""By operation. Those that a GPU would need no kernel for are left out."""

_AS_ON_THE_CPU = DispatchKeySet(DispatchKey.CPU)
_VIEWS = {
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "set_",
    "is_set_to",
}
_WITHOUT_A_KERNEL = {"empty", "empty_strided", "resize_", "_local_scalar_dense"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_TAKING_HOST_SCALARS = ("fill", "masked_fill", "index_fill", "where", "_foreach", "_fused", *_INDEXING)
_NOT_LISTED_FOR_THE_CPU = {"copy_", "convolution", "convolution_backward"}
_libraries = []


def install():
    os.environ["ACCELERATE_TORCH_DEVICE"] = f"{NAME}:0"
    _setup_privateuseone_for_python_backend(NAME, _backend())
    torch.autograd.set_multithreading_enabled(False)  # the backend has no streams for autograd's threads
    nothing = dict.fromkeys(["empty_cache", "synchronize", "set_device_index"], lambda *_: None)
    vars(torch.accelerator).update(nothing, current_device_index=lambda: 0, device_count=lambda: 1)
    torch.UntypedStorage.clone = _cloning(torch.UntypedStorage.clone)

    hub_kernels.get_device_type = lambda _: "cpu"  # the `kernels` package knows only real devices

    aten, autocast = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([aten, autocast])
    autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for key in "PrivateUse1", "AutogradPrivateUse1":  # so that `.to()` keeps parameters and their ties
        aten.impl("_has_compatible_shallow_copy_type", lambda a, b: not (a.is_meta or b.is_meta), key)
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, full = qualified.partition("::")
        name, _, overload = full.partition(".")
        if (
            space != "aten"
            or name == "_fused_sdp_choice"
            or has_kernel(qualified, "CompositeImplicitAutograd")
        ):
            continue
        if has_kernel(qualified, "CPU") or full in _NOT_LISTED_FOR_THE_CPU:
            operation = getattr(getattr(torch.ops.aten, name), overload or "default")
            as_view = partial(operation.redispatch, _AS_ON_THE_CPU)
            aten.impl(full, as_view if name in _VIEWS else partial(_run, operation, name), "PrivateUse1")


def _backend():
    module, ignore = ModuleType(f"torch.{NAME}"), lambda *_: None
    vars(module).update(
        dict.fromkeys(["manual_seed", "manual_seed_all", "set_device", "empty_cache", "synchronize"], ignore),
        **dict.fromkeys(["is_initialized", "is_available"], lambda: True),
        _is_in_bad_fork=lambda: False,
        current_device=lambda: 0,
        device_count=lambda: 1,
        device=lambda _: nullcontext(),
        get_rng_state=lambda *_: torch.get_rng_state(),
        set_rng_state=lambda state, *_: torch.set_rng_state(state),
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    )
    return module


@cache
def _signature(operation):
    """The arguments' names, whether each is a tensor, and the names of those that are written to."""
    arguments = operation._schema.arguments
    outputs = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
    return [each.name for each in arguments], [str(each.type) == "Tensor" for each in arguments], outputs


def _run(operation, name, /, *args, **kwargs):
    names, wants_tensor, outputs = _signature(operation)
    given = dict(zip(names, args, strict=False)) | kwargs
    if not torch._C._should_allow_numbers_as_tensors(name):  # the dispatcher has unwrapped such scalars
        args = [
            torch.as_tensor(each) if wants else each for each, wants in zip(args, wants_tensor, strict=False)
        ]
    written = [given.get(each) for each in outputs]
    device = _common_device(operation, name, given, _tensors(written))

    originals = {}

    def unwrap(tensor):
        if tensor.is_cpu:
            return tensor
        host = _on_host(tensor)
        originals[id(host)] = tensor, host
        return host

    on_host = {"device": "cpu"} if kwargs.get("device") is not None else {}
    args, kwargs = (
        _mapped(unwrap, args),
        {key: _mapped(unwrap, each) for key, each in kwargs.items()} | on_host,
    )
    result = operation(*args, **kwargs)
    launches[name] += name not in _WITHOUT_A_KERNEL
    for tensor, host in originals.values() if written else ():
        if tensor.shape != host.shape or (host.numel() and tensor.data_ptr() != host.data_ptr()):  # resized
            _back_with(tensor, host, tensor.device)

    def wrap(host):
        if id(host) in originals:
            return originals[id(host)][0]
        return host if any(host is each for each in written) else _on_device(host, device)

    return _mapped(wrap, result)


def _common_device(operation, name, given, written):
    takes_scalars = torch.Tag.pointwise in operation.tags or name.startswith(_TAKING_HOST_SCALARS)
    devices = {tensor.device for tensor in written}
    for argument, value in given.items():
        may_stay = name in _INDEXING and argument == "indices"
        for tensor in _tensors(value):
            if not (tensor.is_cpu and (may_stay or (takes_scalars and tensor.ndim == 0))):
                devices.add(tensor.device)
    if given.get("device") is not None:
        devices.add(torch.device(NAME, given["device"].index or 0))
    if given.get("generator") is not None:
        devices.add(given["generator"].device)
    if len(devices) > 1 and name not in ("copy_", "_copy_from"):
        raise RuntimeError(f"{operation} got tensors on {' and '.join(sorted(map(str, devices)))}.")
    return next(device for device in devices if device.type == NAME)


def _tensors(value):
    found = []
    _mapped(found.append, value)
    return found


def _mapped(change, value):
    if isinstance(value, torch.Tensor):
        return change(value)
    return type(value)([_mapped(change, each) for each in value]) if type(value) in (list, tuple) else value


def _on_host(tensor):
    if (storage := getattr(tensor.untyped_storage(), "host", None)) is None:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")  # it has no elements
    blank = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return blank.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


class _Placed(torch.Tensor):
    """Only a wrapper subclass can be made on a device with an index, and a plain tensor then from that."""

    __torch_dispatch__ = classmethod(lambda *_: NotImplemented)


def _on_device(host, device):
    if not device.index:
        return _back_with(torch._C._acc.create_empty_tensor((0,), host.dtype), host, device)
    placed = torch.Tensor._make_wrapper_subclass(_Placed, (0,), dtype=host.dtype, device=device)
    with torch._C._DisableTorchDispatch():
        return _back_with(torch.Tensor._make_subclass(torch.Tensor, placed), host, device)


def _back_with(tensor, host, device):
    place = _alias(host.untyped_storage(), device), host.storage_offset(), host.shape, host.stride()
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(_AS_ON_THE_CPU, tensor, *place)
    return tensor


def _alias(host, device):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device, host.nbytes())
    storage.host = host
    return storage


def _cloning(clone):
    """For `deepcopy`, since the backend has no allocator."""

    def cloned(storage):
        if storage.device.type != NAME:
            return clone(storage)
        return _alias(clone(getattr(storage, "host", torch.UntypedStorage(0))), storage.device)

    return cloned
