// What TileLang's HIP code needs from ROCm and the C++ library, for a compiler that has neither.
//
// Every header that TileLang's templates name (hip/..., rocwmma/..., <type_traits>) forwards here.
// Types have the size, alignment and conversions of AMD's, and functions use the same compiler
// builtins, so that code tuned against this prelude is the code that hipcc builds.
// Each build has its own copy of these files, which `#pragma once` would tell from the copy that
// was precompiled.
#ifndef PRELUDE_H
#define PRELUDE_H

#include "std.h"

#include "language.h"
#include "vectors.h"

#include "bits.h"
#include "maths.h"
#include "wave.h"

#include "float16.h"
#include "float8.h"

#include "atomics.h"
#include "print.h"

#endif
