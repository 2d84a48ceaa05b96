"""A TileLang kernel as a PyTorch operator, under `torch.compile`.

One compiled kernel serves any number of rows, and any row stride.
"""

import tilelang
import tilelang.language as T
import torch

import tilelang_mfma

tilelang_mfma.enable()


@tilelang.jit(out_idx=[2])
def linear_kernel(N, K, block_M=64, block_N=64, block_K=64):
    M, row_stride = T.dynamic("M"), T.dynamic("row_stride")

    @T.prim_func
    def linear(
        X: T.StridedTensor((M, K), (row_stride, 1), "float16"),
        W: T.Tensor((N, K), "float16"),
        Y: T.Tensor((M, N), "float16"),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=256) as (bx, by):
            x = T.alloc_shared((block_M, block_K), "float16")
            w = T.alloc_shared((block_N, block_K), "float16")
            y = T.alloc_fragment((block_M, block_N), "float32")
            T.clear(y)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=2):
                T.copy(X[by * block_M, k * block_K], x)
                T.copy(W[bx * block_N, k * block_K], w)
                T.gemm_v2(x, w, y, transpose_B=True)
            T.copy(y, Y[by * block_M, bx * block_N])

    return linear


@torch.library.custom_op("mfma_example::linear", mutates_args=())
def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Computes `x @ weight.T`. The kernel itself refuses a wrong dtype, shape or device."""
    if x.stride(-1) != 1:
        x = x.contiguous()
    return linear_kernel(*weight.shape)(x, weight.contiguous())


@linear.register_fake
def _(x, weight):
    return x.new_empty(x.shape[0], weight.shape[0])


def mlp(x, up, down, linear=linear):
    return linear(torch.relu(linear(x, up)), down)


def main(backend="inductor"):
    device = "cuda" if torch.version.hip and torch.cuda.is_available() else "cpu"
    up, down = (torch.randn(shape, device=device).half() / 8 for shape in [(128, 64), (64, 128)])
    compiled = torch.compile(mlp, fullgraph=True, dynamic=True, backend=backend)
    for rows in (70, 5):
        x = torch.randn(rows, 192, device=device).half()[:, 64:128]  # A slice of wider rows.
        expected = mlp(x, up, down, linear=torch.nn.functional.linear)
        torch.testing.assert_close(compiled(x, up, down), expected, atol=1e-2, rtol=1e-2)
        print(f"{rows} rows match torch")


if __name__ == "__main__":
    main()
