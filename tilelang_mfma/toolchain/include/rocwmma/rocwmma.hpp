#include <prelude/prelude.h>
