#pragma once

// The work behind a pruner's members.

#include "secateur/model/run/accumulation.hpp"
#include "secateur/model/run/quantized_weights.hpp"
#include "secateur/model/run/rewinding.hpp"
#include "secateur/model/run/stepping.hpp"
