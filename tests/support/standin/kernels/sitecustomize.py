"""Have the CPU do the work of CUDA's kernels, in the stand-in's memory."""

import ctypes
import sys
import warnings
from importlib.machinery import PathFinder

# These only allocate, describe or copy memory, which the stand-in can do.
NEED_NO_KERNEL = {"empty", "empty_strided", "resize_", "set_", "record_stream", "is_set_to"}
NEED_NO_KERNEL |= {"_local_scalar_dense", "is_pinned", "_pin_memory", "_fused_sdp_choice"}


def on_cpu(torch, operator):
    from torch.utils._pytree import tree_map

    def kernel(*args, **kwargs):
        devices, originals = [], {}

        def to_cpu(value):
            if isinstance(value, torch.device) and value.type == "cuda":
                devices.append(value)
                return torch.device("cpu")
            if not isinstance(value, torch.Tensor) or not value.is_cuda:
                return value
            devices.append(value.device)
            torch.cuda.current_stream(value.device).synchronize()
            view = torch.empty(value.shape, dtype=value.dtype)
            if value.numel():
                storage = value.untyped_storage()
                memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
                shared = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
                view.set_(shared, value.storage_offset(), value.shape, value.stride())
            originals[id(view)] = value, view
            return view

        def to_gpu(value):
            if not isinstance(value, torch.Tensor):
                return value
            original, _ = originals.get(id(value), (None, None))
            if original is None:
                return torch.empty_like(value, device=devices[0]).copy_(value)
            if original.shape != value.shape:  # It was an empty tensor, given as `out`.
                original.resize_(value.shape).copy_(value)
            return original

        return tree_map(to_gpu, operator(*tree_map(to_cpu, args), **tree_map(to_cpu, kwargs)))

    return kernel


def replace_kernels(torch):
    global library
    library = torch.library.Library("aten", "IMPL")
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in ("aten::copy_", *names):
            space, _, full_name = name.partition("::")
            packet, _, overload = full_name.partition(".")
            if space == "aten" and packet not in NEED_NO_KERNEL:
                operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
                if not operator.is_view:
                    library.impl(operator, on_cpu(torch, operator), "CUDA")


class Finder:
    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name) if name == "torch" else None
        if spec:
            execute = spec.loader.exec_module

            def exec_module(torch):
                execute(torch)
                replace_kernels(torch)

            spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, Finder())
