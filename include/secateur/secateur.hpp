#pragma once

// The library on the CPU. It needs only the standard library and threads.

#include "secateur/core/any_view.hpp"
#include "secateur/core/tensor_view.hpp"
#include "secateur/core/unit.hpp"
#include "secateur/cpu/backend.hpp"
#include "secateur/cpu/executor.hpp"
#include "secateur/mask/apply.hpp"
#include "secateur/mask/channels.hpp"
#include "secateur/mask/convert.hpp"
#include "secateur/mask/mask.hpp"
#include "secateur/mask/masked.hpp"
#include "secateur/mask/operations.hpp"
#include "secateur/prune/allocate.hpp"
#include "secateur/prune/budgets.hpp"
#include "secateur/prune/criteria.hpp"
#include "secateur/prune/scores.hpp"
#include "secateur/prune/taylor.hpp"
#include "secateur/quant/convert.hpp"
#include "secateur/quant/fake_quantize.hpp"
#include "secateur/quant/observer.hpp"
#include "secateur/quant/qat_state.hpp"
