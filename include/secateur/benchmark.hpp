#pragma once

// Times a CPU kernel beside the least that its memory traffic can cost.

#include "secateur/benchmark/cold.hpp"
#include "secateur/benchmark/limits.hpp"
#include "secateur/benchmark/race.hpp"
#include "secateur/benchmark/share.hpp"
#include "secateur/secateur.hpp"
