// uint4, float2 and the rest. As in ROCm they are structs, not native vectors: a copy of one is
// a memcpy to the optimiser.
#pragma once

namespace prelude {

template <class T, unsigned n> struct Members;
template <class T> struct Members<T, 1> { T x; };
template <class T> struct alignas(2 * sizeof(T)) Members<T, 2> { T x, y; };
template <class T> struct Members<T, 3> { T x, y, z; };
template <class T> struct alignas(4 * sizeof(T)) Members<T, 4> { T x, y, z, w; };

} // namespace prelude

template <class T, unsigned n> struct HIP_vector_type : prelude::Members<T, n> {
  HIP_vector_type() = default;
  template <class... U, std::enable_if_t<(n > 1 && sizeof...(U) == n), int> = 0>
  constexpr HIP_vector_type(U... values) : prelude::Members<T, n>{static_cast<T>(values)...} {}
  PRELUDE_FN explicit HIP_vector_type(T value) {
    for (unsigned i = 0; i < n; ++i)
      (*this)[i] = value;
  }
  PRELUDE_FN T &operator[](size_t i) { return reinterpret_cast<T *>(this)[i]; }
  PRELUDE_FN const T &operator[](size_t i) const { return reinterpret_cast<const T *>(this)[i]; }
};

#define PRELUDE_ELEMENTWISE(op)                                                                    \
  template <class T, unsigned n>                                                                   \
  PRELUDE_FN HIP_vector_type<T, n> operator op(HIP_vector_type<T, n> a,                            \
                                               const HIP_vector_type<T, n> &b) {                   \
    for (unsigned i = 0; i < n; ++i)                                                               \
      a[i] = a[i] op b[i];                                                                         \
    return a;                                                                                      \
  }                                                                                                \
  template <class T, unsigned n, class U, std::enable_if_t<__is_arithmetic(U), int> = 0>           \
  PRELUDE_FN HIP_vector_type<T, n> operator op(const HIP_vector_type<T, n> &a, U b) {              \
    return a op HIP_vector_type<T, n>(b);                                                          \
  }                                                                                                \
  template <class T, unsigned n, class U, std::enable_if_t<__is_arithmetic(U), int> = 0>           \
  PRELUDE_FN HIP_vector_type<T, n> operator op(U a, const HIP_vector_type<T, n> &b) {              \
    return HIP_vector_type<T, n>(a) op b;                                                          \
  }                                                                                                \
  template <class T, unsigned n, class U>                                                          \
  PRELUDE_FN HIP_vector_type<T, n> &operator op##=(HIP_vector_type<T, n> &a, const U &b) {         \
    return a = a op b;                                                                             \
  }
PRELUDE_ELEMENTWISE(+) PRELUDE_ELEMENTWISE(-) PRELUDE_ELEMENTWISE(*) PRELUDE_ELEMENTWISE(/)
PRELUDE_ELEMENTWISE(%) PRELUDE_ELEMENTWISE(&) PRELUDE_ELEMENTWISE(|) PRELUDE_ELEMENTWISE(^)
PRELUDE_ELEMENTWISE(<<) PRELUDE_ELEMENTWISE(>>)
#undef PRELUDE_ELEMENTWISE

#define PRELUDE_UNARY(op)                                                                          \
  template <class T, unsigned n>                                                                   \
  PRELUDE_FN HIP_vector_type<T, n> operator op(HIP_vector_type<T, n> a) {                          \
    for (unsigned i = 0; i < n; ++i)                                                               \
      a[i] = op a[i];                                                                              \
    return a;                                                                                      \
  }
PRELUDE_UNARY(-) PRELUDE_UNARY(~)
#undef PRELUDE_UNARY

// The makers are templates only so that the unused ones cost nothing to parse.
#define PRELUDE_VECTOR(name, T, n, ...)                                                            \
  using name##n = HIP_vector_type<T, n>;                                                           \
  template <class V = name##n> PRELUDE_FN V make_##name##n __VA_ARGS__
#define PRELUDE_VECTORS(name, T)                                                                   \
  PRELUDE_VECTOR(name, T, 1, (T x) { return V(x); })                                               \
  PRELUDE_VECTOR(name, T, 2, (T x, T y) { return V(x, y); })                                       \
  PRELUDE_VECTOR(name, T, 3, (T x, T y, T z) { return V(x, y, z); })                               \
  PRELUDE_VECTOR(name, T, 4, (T x, T y, T z, T w) { return V(x, y, z, w); })
PRELUDE_VECTORS(char, char)
PRELUDE_VECTORS(uchar, unsigned char)
PRELUDE_VECTORS(short, short)
PRELUDE_VECTORS(ushort, unsigned short)
PRELUDE_VECTORS(int, int)
PRELUDE_VECTORS(uint, unsigned)
PRELUDE_VECTORS(long, long)
PRELUDE_VECTORS(ulong, unsigned long)
PRELUDE_VECTORS(longlong, long long)
PRELUDE_VECTORS(ulonglong, unsigned long long)
PRELUDE_VECTORS(float, float)
PRELUDE_VECTORS(double, double)
#undef PRELUDE_VECTORS
#undef PRELUDE_VECTOR
