// Reinterpretation and integer intrinsics.
#pragma once

#define PRELUDE_REINTERPRET(name, From, To)                                                        \
  PRELUDE_FN To name(From x) { return __builtin_bit_cast(To, x); }
PRELUDE_REINTERPRET(__int_as_float, int, float)
PRELUDE_REINTERPRET(__uint_as_float, unsigned, float)
PRELUDE_REINTERPRET(__float_as_int, float, int)
PRELUDE_REINTERPRET(__float_as_uint, float, unsigned)
PRELUDE_REINTERPRET(__double_as_longlong, double, long long)
PRELUDE_REINTERPRET(__longlong_as_double, long long, double)

PRELUDE_FN double __hiloint2double(int high, int low) {
  return __builtin_bit_cast(double, uint64_t(high) << 32 | uint32_t(low));
}

PRELUDE_FN unsigned __popc(unsigned x) { return __builtin_popcount(x); }
PRELUDE_FN unsigned __popcll(unsigned long long x) { return __builtin_popcountll(x); }
PRELUDE_FN int __clz(int x) { return __builtin_clzg(unsigned(x), 32); }
PRELUDE_FN int __clzll(long long x) { return __builtin_clzg(uint64_t(x), 64); }
PRELUDE_FN unsigned __ffs(int x) { return __builtin_ffs(x); }
PRELUDE_FN unsigned __ffsll(long long x) { return __builtin_ffsll(x); }
PRELUDE_FN unsigned __brev(unsigned x) { return __builtin_bitreverse32(x); }
PRELUDE_FN unsigned __umulhi(unsigned x, unsigned y) { return uint64_t(x) * y >> 32; }
PRELUDE_FN int __mulhi(int x, int y) { return int64_t(x) * y >> 32; }

// Byte i of the result is the byte of y:x that nibble i of the selector names.
PRELUDE_FN unsigned __byte_perm(unsigned x, unsigned y, unsigned selector) {
  unsigned bytes = 0;
  for (int i = 0; i < 4; ++i)
    bytes |= (selector >> 4 * i & 7) << 8 * i;
  return __builtin_amdgcn_perm(y, x, bytes);
}
