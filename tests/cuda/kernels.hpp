#pragma once

#include <secateur/secateur.hpp>

namespace sec = secateur;

// nvcc compiles these, and g++ their callers.

sec::mask<> prune_on_the_cpu(sec::cpu& ex, sec::tensor_view<float> weight);
sec::mask<sec::device> prune_on_a_gpu(sec::tensor_view<float> weight);
