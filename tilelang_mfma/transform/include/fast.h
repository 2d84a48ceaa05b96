// The chip's own exponential and logarithm, which take denormal inputs and results for zero.
namespace tl_mfma::fast {

TL_DEVICE float exp2(float x) { return __builtin_amdgcn_exp2f(x); }
TL_DEVICE float exp(float x) { return exp2(x * 0x1.715476p+0f); }
TL_DEVICE float log2(float x) { return __builtin_amdgcn_logf(x); }

} // namespace tl_mfma::fast
