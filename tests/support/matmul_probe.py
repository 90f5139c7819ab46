"""`accumulate_matmul` on one float32 tile. As a script, it prints the PTX."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from sublayers.triton_kernels.launch import COMPILE_OPTIONS
from sublayers.triton_kernels.tiles import accumulate_matmul


@triton.jit
def matmul_kernel(acc, rows):
    offs = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tile = tl.load(rows + offs)
    tl.store(acc + offs, accumulate_matmul(tl.load(acc + offs), tile, tile, "ieee"))


if __name__ == "__main__":
    source = triton.compiler.ASTSource(matmul_kernel, {"acc": "*fp32", "rows": "*fp32"})
    print(triton.compile(source, GPUTarget("cuda", 90, 32), COMPILE_OPTIONS).asm["ptx"])
