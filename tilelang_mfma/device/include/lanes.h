// Neighbouring elements as one native vector, which is what packed instructions are chosen from.
namespace tl_mfma::num {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
template <class T, int n> using Lanes = T __attribute__((ext_vector_type(n)));

// What is known about a float32 that is about to be narrowed.
enum Known {
  nothing,
  short_nans, // If it is a NaN, then a quiet one with zeros in its low 16 bits.
  exact,      // The narrow format holds it.
};

// TileLang's bfloat16 and float8 are structs: a vector holds their bits.
template <class T> TL_DEVICE auto bits_or_value(T x) {
  if constexpr (!__is_class(T)) return x;
  else if constexpr (sizeof(T) == 1) return __builtin_bit_cast(u8, x);
  else return __builtin_bit_cast(u16, x);
}

template <class T, class... More> TL_DEVICE auto lanes(T first, More... more) {
  using Lane = decltype(bits_or_value(first));
  return Lanes<Lane, 1 + sizeof...(more)>{bits_or_value(first), Lane(bits_or_value(more))...};
}

template <class T, int n, class From> TL_DEVICE Lanes<T, n> as(From x) {
  return __builtin_bit_cast(Lanes<T, n>, x);
}

template <class To, class T, int n> TL_DEVICE Lanes<To, n> to(Lanes<T, n> x) {
  return __builtin_convertvector(x, Lanes<To, n>);
}

// Builds the vector whose lanes i and i + 1 are pair(i).
template <class T, int n, class Pair> TL_DEVICE Lanes<T, n> by_pairs(Pair pair) {
  Lanes<T, n> all;
#pragma unroll
  for (int i = 0; i < n; i += 2) {
    Lanes<T, 2> two = as<T, 2>(pair(i));
    all[i] = two[0], all[i + 1] = two[1];
  }
  return all;
}

// Spreads bytes i and i + 1 into the low or the high halves of two 16-bit lanes. The compiler's
// own widening takes several instructions.
template <bool high, int n> TL_DEVICE Lanes<u16, 2> spread(Lanes<u8, n> bytes, int i) {
  if constexpr (n % 4) return to<u16>(lanes(bytes[i], bytes[i + 1])) << u16(8 * high);
  else {
    u32 picks = i % 4 * 0x10001 + 0x10000, zeros = 0x0c000c;
    u32 selector = high ? picks << 8 | zeros : picks | zeros << 8;
    return as<u16, 2>(__builtin_amdgcn_perm(0, as<u32, n / 4>(bytes)[i / 4], selector));
  }
}

template <int alignment, class V> TL_DEVICE void store(void *address, V value) {
  __builtin_memcpy(__builtin_assume_aligned(address, alignment), &value, sizeof value);
}

template <class T, class U> TL_DEVICE T choose(int first, T a, U b) { return first ? a : T(b); }

template <class T, int n> TL_DEVICE Lanes<T, n> choose(Lanes<int, n> first, Lanes<T, n> a, Lanes<T, n> b) {
  return by_pairs<T, n>([&](int i) {
    return lanes(choose(first[i], a[i], b[i]), choose(first[i + 1], a[i + 1], b[i + 1]));
  });
}

template <class T> TL_DEVICE T either(bool first, T a, T b) {
  if (first) return a;
  return b;
}

// Hides from LLVM that the value was loaded.
template <class T> TL_DEVICE T opaque(T value) {
  int words[(sizeof(T) + 3) / 4] = {};
  __builtin_memcpy(words, &value, sizeof(T));
#pragma unroll
  for (int &word : words) asm("" : "+v"(word));
  __builtin_memcpy(&value, words, sizeof(T));
  return value;
}

// Divides in a call, or TileLang would fold it and print the constant with too few digits.
TL_DEVICE double reciprocal(float x) { return 1.0 / double(x); }

template <class T> TL_DEVICE T same(T x) { return x; }
TL_DEVICE float representable(float x) { return x; } // Marks what a narrower type holds.
template <class V> TL_DEVICE V add(V a, V b) { return a + b; }
template <class V> TL_DEVICE V sub(V a, V b) { return a - b; }
template <class V> TL_DEVICE V mul(V a, V b) { return a * b; }

} // namespace tl_mfma::num
