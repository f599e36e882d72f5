#pragma once

// Adds whole models and many ranks to secateur.hpp. For a GPU, include gpu.cuh as well.

#include "secateur/distributed/replicas.hpp"
#include "secateur/model/plan/queries.hpp"
#include "secateur/model/run/once.hpp"
#include "secateur/model/run/pruner.hpp"
#include "secateur/model/run/run_rounds.hpp"
#include "secateur/model/run/sharding.hpp"
#include "secateur/model/run/shrink.hpp"
#include "secateur/secateur.hpp"
