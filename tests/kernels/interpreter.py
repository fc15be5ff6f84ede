"""Run Liger's real kernels without a GPU, in Triton's interpreter. For a rank, which soon ends."""

import os

import numpy as np

from isotrain.kernels import liger


def use_liger(device):
    """Have isotrain take tensors on `device` for ones that Triton can reach."""
    liger._is_on_cuda = lambda x: x.device.type == device


def interpret(device):
    """Returns a list that gains the name of each kernel that is launched."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter, jit

    use_liger(device)
    launches = []
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    convert, cast, binary = interpreter._implicit_cvt, builder.cast_impl, builder.binary_op

    def argument(value):
        """A compiled kernel gets a float as a float32 scalar."""
        if type(value) is not float:
            return convert(value)
        return tl.tensor(interpreter.TensorHandle(np.float32([value]), tl.float32), tl.float32)

    def rounded(self, source, kind):
        """To the nearest bf16, as a GPU rounds. The interpreter would cut the rest off."""
        if (source.dtype.scalar, kind.scalar) != (tl.float32, tl.bfloat16):
            return cast(self, source, kind)
        bits = np.asarray(source.data).view(np.uint32)
        bits = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return interpreter.TensorHandle(np.asarray(bits, np.uint16), tl.bfloat16)

    def arithmetic(self, left, right, operation):
        """NumPy has no bf16, so the interpreter would compute with its bits as integers."""
        if left.dtype.scalar != tl.bfloat16:
            return binary(self, left, right, operation)
        wide = (cast(self, x, tl.float32) for x in (left, right))
        return rounded(self, binary(self, *wide, operation), tl.bfloat16)

    def patch_tensor(kind, scope):
        """Triton 3.6 takes a loop's bound by `int` of a vector, which NumPy 2.4 refuses."""
        patch(kind, scope)
        scope.set_attr(kind, "__index__", lambda self: self.handle.data.item())

    def in_place(self, arguments, options):
        """A simulated GPU's memory is the host's, and copies to the host would count as waits."""
        launches.append(self.fn.__name__)
        return arguments, options

    interpreter._implicit_cvt, builder.cast_impl, builder.binary_op = argument, rounded, arithmetic
    patch, interpreter._patch_lang_tensor = interpreter._patch_lang_tensor, patch_tensor
    executor._init_args_hst, executor._restore_args_dev = in_place, lambda *_: None
    # torch may have imported Triton's own functions before the variable was set.
    jit.JITFunction.__call__ = lambda self, *args, **options: interpreter.InterpretedFunction(
        self.fn
    )(*args, **options)
    return launches
