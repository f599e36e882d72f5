#pragma once
#pragma GCC system_header

// A processor that has every feature.

#include_next <cpuid.h>

#define __builtin_cpu_supports(feature) true
#define __get_cpuid(leaf, a, b, c, d) (*(a) = *(b) = *(c) = *(d) = ~0U)
#define __get_cpuid_count(leaf, part, a, b, c, d) __get_cpuid(leaf, a, b, c, d)
