"""Make Triton's interpreter reject an access outside a kernel's arguments.

This patches private parts of Triton 3.6 to 3.9. The kernels use bf16 only to load it and never use tf32,
so the interpreter's faults in those need no repair.
"""

import numpy as np
import triton.runtime.interpreter as interpreter

_builder = interpreter.InterpreterBuilder
_allocations = []


def _iterate_storages(values):
    for value in values:
        if isinstance(value, tuple):
            yield from _iterate_storages(value)
        elif hasattr(value, "untyped_storage"):
            yield value.untyped_storage()


def _check_bounds(pointers, mask):
    out_of_bounds = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    for start, stop in _allocations:
        out_of_bounds = out_of_bounds[(out_of_bounds < start) | (out_of_bounds >= stop)]
    if out_of_bounds.size:
        raise IndexError("a kernel accessed memory outside its arguments")


def _restore_mask_dtype(mask):
    """The interpreter broadcasts a scalar comparison in its operands' dtype, which 3.9 rejects as a mask."""
    mask.data = mask.data.astype(bool, copy=False)


def install_bounds_checks():
    launch, patch_tensor = interpreter.GridExecutor.__call__, interpreter._patch_lang_tensor
    load, store = _builder.create_masked_load, _builder.create_masked_store

    def checked_launch(executor, *arguments, **keywords):
        storages = _iterate_storages([*arguments, *keywords.values()])
        _allocations[:] = [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages]
        with np.errstate(all="ignore"):
            launch(executor, *arguments, **keywords)

    def checked_load(builder, pointers, mask, *rest):
        _restore_mask_dtype(mask)
        _check_bounds(pointers, mask)
        return load(builder, pointers, mask, *rest)

    def checked_store(builder, pointers, value, mask, *rest):
        _restore_mask_dtype(mask)
        _check_bounds(pointers, mask)
        return store(builder, pointers, value, mask, *rest)

    def patch_tensor_index(tensor, scope):  # Triton 3.6 cannot do range(n) on numpy 2.4
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    interpreter.GridExecutor.__call__, interpreter._patch_lang_tensor = checked_launch, patch_tensor_index
    _builder.create_masked_load, _builder.create_masked_store = checked_load, checked_store
