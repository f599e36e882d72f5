#pragma once

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>
#include <c10/util/Logging.h>

#include "adapters/fixtures.hpp"

// libtorch has a macro of this name too.
#undef CHECK
#define CHECK(...) DOCTEST_CHECK(__VA_ARGS__)
