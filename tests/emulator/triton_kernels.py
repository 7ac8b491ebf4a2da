"""Prints, as JSON, the PTX that Triton makes of some usual kernels. It needs no GPU."""

import json

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

SIDE = tl.constexpr(64)


@triton.jit
def product(a, b, out, inner):
    """Multiplies 64 rows of `a` by the transpose of the 64 rows of `b`."""
    rows, step = tl.program_id(0) * SIDE + tl.arange(0, SIDE), tl.arange(0, SIDE)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, inner, SIDE):
        left = tl.load(a + rows[:, None] * inner + start + step[None, :])
        right = tl.load(b + step[None, :] * inner + start + step[:, None])
        total += tl.dot(left, right).to(tl.float32)
    tl.store(out + rows[:, None] * SIDE + step[None, :], total)


@triton.jit
def softmax(x, out, width):
    columns = tl.arange(0, 512)
    at = tl.program_id(0) * width + columns
    row = tl.load(x + at, columns < width, -float("inf"), eviction_policy="evict_first")
    weights = tl.exp(row - tl.max(row))
    tl.store(out + at, weights / tl.sum(weights), columns < width)


@triton.jit
def column_sums(x, out):
    step = tl.arange(0, SIDE)
    tl.store(out + step, tl.sum(tl.load(x + step[:, None] * SIDE + step[None, :]), 0))


@triton.jit
def attention(q, k, v, out, length):
    """Computes causal attention a tile at a time, with a running softmax."""
    rows, step = tl.program_id(0) * SIDE + tl.arange(0, SIDE), tl.arange(0, SIDE)
    queries = tl.load(q + rows[:, None] * SIDE + step[None, :])
    top, total = tl.full((SIDE,), -float("inf"), tl.float32), tl.zeros((SIDE,), tl.float32)
    mixed = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, length, SIDE):
        tile = (start + step)[:, None] * SIDE + step[None, :]
        scores = tl.dot(queries, tl.trans(tl.load(k + tile))) / 8
        scores = tl.where(start + step[None, :] <= rows[:, None], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        mixed = mixed * decay[:, None] + tl.dot(weights.to(tl.float16), tl.load(v + tile))
        top, total = new_top, total * decay + tl.sum(weights, 1)
    tl.store(out + rows[:, None] * SIDE + step[None, :], mixed / total[:, None])


def build(kernel, types, architecture):
    # The promise of alignment lets Triton use vectors and asynchronous copies, as it does for PyTorch's tensors.
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(types))}
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), attrs=aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32))
    return {"ptx": compiled.asm["ptx"], "shared": compiled.metadata.shared}


kernels = {
    f"product of {factor}": build(product, [f"*{factor}", f"*{factor}", "*fp32", "i32"], 89)
    for factor in ["fp16", "bf16", "fp32", "i8", "fp8e5"]
}
kernels["softmax"] = build(softmax, ["*fp32", "*fp32", "i32"], 90)
kernels["column_sums"] = build(column_sums, ["*fp32", "*fp32"], 90)
kernels["attention"] = build(attention, ["*fp16", "*fp16", "*fp16", "*fp32", "i32"], 80)
print(json.dumps(kernels))
