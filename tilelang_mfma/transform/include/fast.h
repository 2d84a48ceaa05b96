// The chip's own exponential and logarithm, which take denormal inputs and results for zero.
namespace tl_mfma::num {

#define TL_MFMA_FUNCTION(Name, value)                                                              \
  struct Name {                                                                                    \
    static TL_DEVICE float of(float x) { return value; }                                           \
    template <int n> static TL_DEVICE Lanes<float, n> of(Lanes<float, n> x) {                      \
      return by_pairs<float, n>([&](int i) { return lanes(of(x[i]), of(x[i + 1])); });             \
    }                                                                                              \
  };

TL_MFMA_FUNCTION(Exp2, __builtin_amdgcn_exp2f(x))
TL_MFMA_FUNCTION(Exp, __builtin_amdgcn_exp2f(x * 0x1.715476p+0f))
TL_MFMA_FUNCTION(Log2, __builtin_amdgcn_logf(x))
#undef TL_MFMA_FUNCTION

} // namespace tl_mfma::num
