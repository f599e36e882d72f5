#pragma once

// Pruning and quantization that correct the remaining weights from a layer's inputs. It needs a
// `linear_algebra`: one from adapters/, or the caller's own.

#include "secateur/reconstruct/input_statistic.hpp"
#include "secateur/reconstruct/linear_algebra.hpp"
#include "secateur/reconstruct/residual_statistic.hpp"
#include "secateur/reconstruct/solver.hpp"
#include "secateur/secateur.hpp"
