// printf for the simulator: each call appends its unformatted values to a log, which the runtime
// formats after the launch (runtime/printing.py).
//
// The log arrives in the hidden argument where ROCm passes its own channel to the host, so this
// code must never reach a GPU. The comment left in the assembly tells the toolchain so.
#pragma once

namespace prelude {

struct Log {
  uint64_t used, capacity;
  char bytes[];
};

// A value is a letter for its kind, then 8 bytes or, for text, the characters and a zero.
PRELUDE_FN size_t logged_size(const char *text) {
  size_t size = 2;
  while (*text++)
    ++size;
  return size;
}
PRELUDE_FN void log_value(char *&to, const char *text) {
  *to++ = 's';
  while ((*to++ = *text++))
    ;
}

template <class T> PRELUDE_FN size_t logged_size(T) { return 9; }
template <class T> PRELUDE_FN void log_value(char *&to, T value) {
  constexpr bool real = __is_floating_point(T);
  auto wide = (std::conditional_t<real, double, int64_t>)value;
  *to = real ? 'd' : __is_signed(T) ? 'q' : 'Q';
  __builtin_memcpy(to + 1, &wide, 8);
  to += 9;
}

} // namespace prelude

template <class... T> PRELUDE_FN int printf(const char *format, T... values) {
  asm volatile("; simulator printf");
  using Hidden = const uint64_t __attribute__((address_space(4))) *;
  using Global = prelude::Log __attribute__((address_space(1))) *;
  constexpr int hostcall_buffer = 10;
  auto *log = (prelude::Log *)(Global)((Hidden)__builtin_amdgcn_implicitarg_ptr())[hostcall_buffer];
  size_t size = (prelude::logged_size(format) + ... + prelude::logged_size(values)) + 1;
  size_t start = atomicAdd(&log->used, size);
  if (start + size <= log->capacity) {
    char *to = log->bytes + start;
    prelude::log_value(to, format);
    (prelude::log_value(to, values), ...);
    *to = '.';
  }
  return 0;
}
