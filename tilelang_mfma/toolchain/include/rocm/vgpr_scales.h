// Keeps the scales of a scaled MFMA in VGPRs. See toolchain/scales.py.
#pragma once

namespace tl_mfma {

__attribute__((device, always_inline)) inline int in_vgpr(int scale) {
  asm("" : "+v"(scale));
  return scale;
}

} // namespace tl_mfma

// A literal 0 stays one, since two of them select the instruction with no scales.
#define TL_MFMA_SCALE(s) (__builtin_constant_p(s) && (s) == 0 ? 0 : tl_mfma::in_vgpr(s))

// The preprocessor splits `get<T, N>(i)` at its comma, so the operands are counted from the last.
#define TL_MFMA_9(a, b, c, a_format, b_format, a_byte, a_scale, b_byte, b_scale)                   \
  a, b, c, a_format, b_format, a_byte, TL_MFMA_SCALE(a_scale), b_byte, TL_MFMA_SCALE(b_scale)
#define TL_MFMA_10(first, ...) first, TL_MFMA_9(__VA_ARGS__)
#define TL_MFMA_11(first, ...) first, TL_MFMA_10(__VA_ARGS__)
#define TL_MFMA_12(first, ...) first, TL_MFMA_11(__VA_ARGS__)
#define TL_MFMA_13(first, ...) first, TL_MFMA_12(__VA_ARGS__)
#define TL_MFMA_14(first, ...) first, TL_MFMA_13(__VA_ARGS__)
#define TL_MFMA_15(first, ...) first, TL_MFMA_14(__VA_ARGS__)
#define TL_MFMA_SIXTEENTH(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, chosen, ...) chosen
#define TL_MFMA_SCALED_OPERANDS(...)                                                               \
  TL_MFMA_SIXTEENTH(__VA_ARGS__, TL_MFMA_15, TL_MFMA_14, TL_MFMA_13, TL_MFMA_12, TL_MFMA_11,       \
                    TL_MFMA_10, TL_MFMA_9, )(__VA_ARGS__)

#define __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(...)                                      \
  __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(TL_MFMA_SCALED_OPERANDS(__VA_ARGS__))
#define __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(...)                                       \
  __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(TL_MFMA_SCALED_OPERANDS(__VA_ARGS__))
