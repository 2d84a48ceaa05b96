// The part of the C and C++ libraries that device code uses.
#pragma once

using int8_t = __INT8_TYPE__;
using int16_t = __INT16_TYPE__;
using int32_t = __INT32_TYPE__;
using int64_t = long;
using uint8_t = __UINT8_TYPE__;
using uint16_t = __UINT16_TYPE__;
using uint32_t = __UINT32_TYPE__;
using uint64_t = unsigned long;
using intptr_t = long;
using uintptr_t = unsigned long;
using size_t = decltype(sizeof(0));
using ptrdiff_t = long;
using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;
using ulong = unsigned long;
static_assert(sizeof(long) == 8, "the prelude needs a 64-bit long");

#define NULL nullptr
#define INT_MAX __INT_MAX__
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 0xffffffffu
#define FLT_MAX __FLT_MAX__
#define FLT_MIN __FLT_MIN__
#define INFINITY __builtin_inff()
#define HUGE_VALF __builtin_inff()
#define HUGE_VAL __builtin_inf()
#define NAN __builtin_nanf("")
#define assert(condition) ((condition) ? (void)0 : __builtin_trap())

namespace std {

using ::int16_t, ::int32_t, ::int64_t, ::int8_t, ::intptr_t, ::ptrdiff_t, ::size_t;
using ::uint16_t, ::uint32_t, ::uint64_t, ::uint8_t, ::uintptr_t;

template <class T, T v> struct integral_constant {
  static constexpr T value = v;
  constexpr operator T() const { return v; }
};
template <bool v> using bool_constant = integral_constant<bool, v>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;

template <bool, class T = void> struct enable_if {};
template <class T> struct enable_if<true, T> { using type = T; };
template <bool b, class T = void> using enable_if_t = typename enable_if<b, T>::type;

template <bool, class T, class> struct conditional { using type = T; };
template <class T, class F> struct conditional<false, T, F> { using type = F; };
template <bool b, class T, class F> using conditional_t = typename conditional<b, T, F>::type;

template <class T, class U> struct is_same : bool_constant<__is_same(T, U)> {};
template <class T, class U> inline constexpr bool is_same_v = __is_same(T, U);

#define PRELUDE_PREDICATE(name)                                                                    \
  template <class T> struct name : bool_constant<__##name(T)> {};                                  \
  template <class T> inline constexpr bool name##_v = __##name(T);
PRELUDE_PREDICATE(is_integral)
PRELUDE_PREDICATE(is_floating_point)
PRELUDE_PREDICATE(is_arithmetic)
PRELUDE_PREDICATE(is_signed)
PRELUDE_PREDICATE(is_unsigned)
PRELUDE_PREDICATE(is_pointer)
#undef PRELUDE_PREDICATE

#define PRELUDE_TRANSFORM(name, builtin)                                                           \
  template <class T> struct name { using type = builtin(T); };                                     \
  template <class T> using name##_t = typename name<T>::type;
PRELUDE_TRANSFORM(decay, __decay)
PRELUDE_TRANSFORM(make_signed, __make_signed)
PRELUDE_TRANSFORM(make_unsigned, __make_unsigned)
PRELUDE_TRANSFORM(remove_cv, __remove_cv)
PRELUDE_TRANSFORM(remove_const, __remove_const)
PRELUDE_TRANSFORM(remove_pointer, __remove_pointer)
PRELUDE_TRANSFORM(remove_reference, __remove_reference_t)
#undef PRELUDE_TRANSFORM

template <class A, class B> struct pair {
  A first;
  B second;
};
template <class A, class B> constexpr pair<A, B> make_pair(A a, B b) { return {a, b}; }
template <class T> constexpr const T &max(const T &a, const T &b) { return a < b ? b : a; }
template <class T> constexpr const T &min(const T &a, const T &b) { return b < a ? b : a; }

} // namespace std
