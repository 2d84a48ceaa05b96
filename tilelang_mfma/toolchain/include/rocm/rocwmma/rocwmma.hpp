// TileLang includes rocWMMA only for the 16-bit types that it brings in, and ROCm often lacks it.
#pragma once

#if __has_include_next(<rocwmma/rocwmma.hpp>)
#include_next <rocwmma/rocwmma.hpp>
#else
#include <hip/hip_bfloat16.h>
#include <hip/hip_fp16.h>
#endif
