#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include <secateur/benchmark.hpp>

namespace bench {

namespace sec = secateur;
namespace kit = secateur::bench;

/// Every limit, row and compiled peer runs on its threads.
sec::cpu& executor();

/// One row in one dtype, ready to run. Its functions own what they need.
struct trial {
  kit::limit against;
  kit::work run;
  /// What peers take, and write to in our place.
  std::map<std::string, kit::bytes> arrays = {};
  kit::work prepare = {};
  /// Unless it is set, the caches are emptied before each turn.
  std::shared_ptr<kit::conditions> under = {};
};

using dtypes = std::initializer_list<sec::dtype>;
inline constexpr dtypes all_dtypes{sec::dtype::float32, sec::dtype::bfloat16, sec::dtype::float16};

/// Registers "name/dtype" for a table of the report.
void add(const char* table, const std::string& name,
         const std::function<trial(sec::cpu&, sec::dtype)>& make, dtypes types = all_dtypes);

template <class T>
std::shared_ptr<T> shared(T value) {
  return std::make_shared<T>(std::move(value));
}

inline kit::bytes bytes_of(sec::mask<>& bits) {
  return {bits.view().words(), (bits.size() + 63) / 64};
}

void add_pruning_rows();
void add_quantization_rows();
void add_model_rows();
void add_small_rows();

}  // namespace bench
