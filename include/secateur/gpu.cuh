#pragma once

// The library on the CPU and on GPUs. Compile the files that include it with nvcc.

#include "secateur/gpu/backend.cuh"
#include "secateur/gpu/executor.cuh"
#include "secateur/secateur.hpp"
