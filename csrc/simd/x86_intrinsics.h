// The real intrinsics, or SIMDe's emulation of them, to test builds that the CPU at hand lacks.
#pragma once

#ifdef SELFRIGHT_EMULATE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>
#else
// GCC 12 warns of its own AVX-512 intrinsics' deliberately undefined operands (bug 105593).
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif
