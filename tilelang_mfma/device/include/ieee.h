// The `T.ieee_` operations, which round once to nearest even, and are not fused with others.
namespace tl_mfma::num {

#define TL_MFMA_EXACT(signature, value)                                                            \
  template <class T> TL_DEVICE T signature {                                                       \
    _Pragma("clang fp contract(off)") return value;                                                \
  }
TL_MFMA_EXACT(ieee_add(T a, T b), a + b)
TL_MFMA_EXACT(ieee_sub(T a, T b), a - b)
TL_MFMA_EXACT(ieee_mul(T a, T b), a * b)
TL_MFMA_EXACT(ieee_fmaf(T a, T b, T c), __builtin_elementwise_fma(a, b, c))
TL_MFMA_EXACT(ieee_fdiv(T a, T b), a / b)
TL_MFMA_EXACT(ieee_frcp(T a), 1 / a)
TL_MFMA_EXACT(ieee_fsqrt(T a), sizeof(T) == 4 ? __builtin_sqrtf(a) : __builtin_sqrt(a))
TL_MFMA_EXACT(ieee_frsqrt(T a), 1 / __builtin_sqrt(a))
#undef TL_MFMA_EXACT

} // namespace tl_mfma::num
