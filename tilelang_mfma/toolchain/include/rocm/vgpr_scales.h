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
#define TL_MFMA_SCALED_OPERANDS(a, b, c, a_format, b_format, a_byte, a_scale, b_byte, b_scale)     \
  a, b, c, a_format, b_format, a_byte, TL_MFMA_SCALE(a_scale), b_byte, TL_MFMA_SCALE(b_scale)
#define __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(...)                                      \
  __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(TL_MFMA_SCALED_OPERANDS(__VA_ARGS__))
#define __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(...)                                       \
  __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(TL_MFMA_SCALED_OPERANDS(__VA_ARGS__))
