// The MFMA instructions, and operands that are widened on their way into one.
namespace tl_mfma {

enum Specials { none, ieee, all_ones, negative_zero };

// A slice of packed minifloats, read as f16 if `Half` and else as bf16. Both hold each exactly.
// `Native` says that the chip has instructions to convert this 8-bit encoding.
template <class S, int Exponent, int Mantissa, int Bias, Specials Kind, bool Native, bool Half, bool Scaled>
struct Widened {
  static constexpr int width = 1 + Exponent + Mantissa;

  template <class V> static TL_DEVICE V get(const void *array, int at, unsigned exponent) {
    constexpr int pairs = sizeof(V) / 4;
    const auto packed = S::template get<unsigned long long>(array, at);
    unsigned wide[pairs];
#pragma unroll
    for (int i = 0; i < pairs; ++i) wide[i] = pair(packed, i, exponent);
    return __builtin_bit_cast(V, wide);
  }

private:
  static TL_DEVICE float number(unsigned code) {
    constexpr unsigned top = 1u << (width - 1), one = 1u << Mantissa, infinity = top - one;
    const unsigned magnitude = code & (top - 1);
    // Read as a normal number, a denormal is too large by half of the smallest normal, and halved.
    const float normal = __builtin_bit_cast(float, (magnitude << (23 - Mantissa)) + ((127 - Bias) << 23));
    const float smallest = __builtin_bit_cast(float, (128 - Bias) << 23);
    unsigned bits = __builtin_bit_cast(unsigned, __builtin_fminf(normal, 2 * normal - smallest));
    if (Kind == ieee && magnitude >= infinity) bits = magnitude == infinity ? 0x7f800000 : 0x7fc00000;
    if (Kind == all_ones ? magnitude == top - 1 : Kind == negative_zero && code == top) bits = 0x7fc00000;
    return __builtin_bit_cast(float, bits | (code & top) << (32 - width));
  }

  static TL_DEVICE unsigned narrowed(Vector<float, 2> two, unsigned exponent) {
    const unsigned power = exponent == 0 ? 0x400000 : exponent == 255 ? 0x7fc00000 : exponent << 23;
    if constexpr (Scaled) two *= __builtin_bit_cast(float, power);
    const auto bits = __builtin_bit_cast(Vector<unsigned, 2>, two);
    if constexpr (Half) return __builtin_bit_cast(unsigned, __builtin_amdgcn_cvt_pkrtz(two[0], two[1]));
    else return __builtin_amdgcn_perm(bits[1], bits[0], 0x07060302);
  }

  // Widens numbers 2i and 2i + 1. The compiler shares what neighbouring calls have in common.
  static TL_DEVICE unsigned pair(unsigned long long packed, int i, unsigned exponent) {
    if constexpr (width == 4) return fp4_pair(packed, i, exponent);
    else if constexpr (width == 8 && Native) {
      const int word = packed >> i / 2 * 32;
      if constexpr (Mantissa == 3)
        return narrowed(i % 2 ? __builtin_amdgcn_cvt_pk_f32_fp8(word, true) : __builtin_amdgcn_cvt_pk_f32_fp8(word, false), exponent);
      else
        return narrowed(i % 2 ? __builtin_amdgcn_cvt_pk_f32_bf8(word, true) : __builtin_amdgcn_cvt_pk_f32_bf8(word, false), exponent);
    } else {
      const unsigned both = packed >> 2 * i * width, mask = (1 << width) - 1;
      return narrowed({number(both & mask), number(both >> width & mask)}, exponent);
    }
  }

#ifdef __gfx950__
  template <int Byte = 0> static TL_DEVICE unsigned fp4_pair(unsigned word, int i, unsigned exponent) {
    if constexpr (Byte < 3)
      if (i > Byte) return fp4_pair<Byte + 1>(word, i, exponent);
    const float scale = __builtin_bit_cast(float, exponent << 23);
    if constexpr (Half) return __builtin_bit_cast(unsigned, __builtin_amdgcn_cvt_scalef32_pk_f16_fp4(word, scale, Byte));
    else return __builtin_bit_cast(unsigned, __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(word, scale, Byte));
  }
#else
  // Four numbers at a time look up their low bytes, and their high ones, in tables of eight.
  static TL_DEVICE unsigned fp4_pair(unsigned word, int i, unsigned exponent) {
    const unsigned codes = __builtin_amdgcn_perm(word >> 4, word, i / 2 ? 0x07030602 : 0x05010400);
    const auto look_up = [&](unsigned bytes) {
      const auto four = [&](unsigned first) {
        const auto two = [&](unsigned code) { return narrowed({number(code), number(code + 1)}, exponent); };
        return __builtin_amdgcn_perm(two(first + 2), two(first), bytes);
      };
      return __builtin_amdgcn_perm(four(4), four(0), codes & 0x07070707);
    };
    const unsigned low = look_up(0x06040200), high = look_up(0x07050301) | (codes << 4 & 0x80808080);
    return __builtin_amdgcn_perm(high, low, i % 2 ? 0x07030602 : 0x05010400);
  }
#endif
};

template <class S> struct Operand;

template <int Size, int Count, int Stride> struct Operand<Slice<Size, Count, Stride>> {
  // Narrow elements that lie apart are picked out of whole words. LLVM would otherwise give each a
  // register of its own, wherever a branch comes between their read and their use.
  template <class V> static TL_DEVICE V get(const void *array, int at, const void *, int) {
    if constexpr (Size < 4 && Stride * Size % 4 == 0) {
      typedef Slice<4, Count, Stride * Size / 4> Words;
      const auto words = Words::template get<Vector<unsigned, Count>>(array, at * Size / 4) >> at * Size % 4 * 8;
      return Slice<Size, Count, 4 / Size>::template get<V>(&words, 0);
    } else return Slice<Size, Count, Stride>::template get<V>(array, at);
  }
};

template <class S, int E, int M, int B, Specials K, bool N, bool H, bool Scaled>
struct Operand<Widened<S, E, M, B, K, N, H, Scaled>> {
  template <class V> static TL_DEVICE V get(const void *array, int at, const void *scales, int scale_at) {
    const unsigned exponent = Scaled ? Slice<1, 1, 1>::get<unsigned char>(scales, scale_at) : 127;
    return Widened<S, E, M, B, K, N, H, Scaled>::template get<V>(array, at, exponent);
  }
};

template <class S> TL_DEVICE void pack(void *to, const void *array, int at) {
  Slice<1, S::bytes, 1>::put(to, 0, Operand<S>::template get<Bits<S::bytes>>(array, at, nullptr, 0));
}

// One function for each instruction in use follows. X, Y and D are slices.
#define TL_MFMA_INSTRUCTION(Name, Builtin, In, InCount, Out, OutCount)                             \
  template <class X, class Y, class D>                                                             \
  TL_DEVICE void Name(const void *x, int xi, const void *y, int yi, void *d, int di,               \
                      const void *s = nullptr, int si = 0) {                                       \
    D::put(d, di, Builtin(Operand<X>::template get<Vector<In, InCount>>(x, xi, s, si),             \
                          Operand<Y>::template get<Vector<In, InCount>>(y, yi, s, si),             \
                          D::template get<Vector<Out, OutCount>>(d, di), 0, 0, 0));                \
  }

// With no scales given, both are the constant 0, which selects the unscaled instruction.
// LLVM does not know that the scaled one needs every lane, and would sink it into a branch that only
// some take, such as a ragged store. The empty asm keeps it alive in place.
#define TL_MFMA_MIXED_INSTRUCTION(Name, Builtin, In, InCount, Out, OutCount)                       \
  template <class X, class Y, class D, int XFormat, int YFormat, class XScales = void,             \
            int XByte = 0, class YScales = void, int YByte = 0, bool InAgprs = false>              \
  TL_DEVICE void Name(const void *x, int xi, const void *y, int yi, void *d, int di,               \
                      const void *xs = nullptr, int xsi = 0, const void *ys = nullptr, int ysi = 0) { \
    const auto acc = Builtin(X::template get<Vector<In, InCount>>(x, xi),                          \
                             Y::template get<Vector<In, InCount>>(y, yi),                          \
                             D::template get<Vector<Out, OutCount>>(d, di), XFormat, YFormat,      \
                             XByte, scales<XScales>(xs, xsi), YByte, scales<YScales>(ys, ysi));    \
    if constexpr (InAgprs) asm volatile("" ::"a"(acc));                                            \
    else if constexpr (!__is_same(XScales, void)) asm volatile("" ::"v"(acc));                     \
    D::put(d, di, acc);                                                                            \
  }

template <class S> TL_DEVICE int scales(const void *array, int at) {
  if constexpr (__is_same(S, void)) return 0;
  else return S::template get<int>(array, at);
}

}  // namespace tl_mfma
