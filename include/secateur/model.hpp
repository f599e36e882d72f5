#pragma once

// Adds whole models and many ranks to secateur.hpp. For a GPU, include gpu.cuh as well.

#include "secateur/distributed/replicas.hpp"
#include "secateur/model/pruner.hpp"
#include "secateur/model/rounds.hpp"
#include "secateur/model/shrink.hpp"
#include "secateur/secateur.hpp"
