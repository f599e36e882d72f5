#pragma once

// Adds GPUs to secateur.hpp. Compile the files that include it with nvcc.

#include "secateur/gpu/backend.cuh"
#include "secateur/gpu/executor.cuh"
#include "secateur/secateur.hpp"
