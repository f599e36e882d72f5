// For ThreadSanitizer: several threads, each with an executor, share all that may be shared.

#include <cstdio>
#include <future>
#include <latch>
#include <thread>

#include <secateur/io/packed_file.hpp>
#include <secateur/model.hpp>

#include "build/digests.hpp"

namespace test {
namespace {

constexpr sec::shape extents{fixed_inputs::rows, fixed_inputs::columns};

sec::model model_of(std::vector<float>& weights, const fixed_inputs& in) {
  sec::model made;
  made.add("w", sec::tensor_view{weights.data(), extents}).gradient =
      sec::tensor_view{in.gradients.data(), extents};
  return made;
}

/// Copies of one pruner share its plan and its rewind point.
std::string train(sec::cpu& ex, sec::pruner pruning, const fixed_inputs& in) {
  std::vector<float> weights = in.weights;
  const sec::model tensors = model_of(weights, in);
  const sec::any_tensor w = tensors.at("w").values;
  pruning.accumulate(ex, tensors);
  pruning.next_round(ex, tensors);
  pruning.rewind(ex, tensors);
  pruning.forward(ex, "w", w, w);
  return digest_of(weights.data(), w.size());
}

/// The first view of codes makes a table that the file keeps.
std::string serve(sec::cpu& ex, const sec::io::packed_file& file, const fixed_inputs& in) {
  std::string digest;
  for (const sec::io::packed_tensor& tensor : file.tensors()) {
    if (tensor.form() == sec::io::stored_form::bitmask && sec::can_multiply(tensor.bitmask())) {
      const auto weights = tensor.bitmask();
      std::vector<float> out(weights.rows());
      sec::multiply(ex, weights, sec::tensor_view{in.weights.data(), {weights.columns()}},
                    sec::tensor_view{out.data(), {weights.rows()}});
      digest += digest_of(out.data(), weights.rows());
    }
  }
  return digest;
}

void on_new_threads(int count, sec::cpu_task task) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int i = 0; i < count; ++i) {
    threads.emplace_back(task, i);
  }
}

bool all_agree() {
  const fixed_inputs in;
  const sec::io::packed_file file(SECATEUR_TEST_DATA "/packed_v1.safetensors");
  sec::cpu alone{{.threads = 1}};
  std::vector<float> weights = in.weights;
  sec::recipe given;
  sec::rule& only = given.rules.emplace_back();
  only.by = "taylor";
  only.budget = sec::global{0.5};
  only.quantize.emplace();
  sec::pruner shared(alone, model_of(weights, in), given);
  shared.set_rewind_point(alone, model_of(weights, in));

  const sec::cpu_options kinds[] = {
      {.threads = 1}, {.threads = 2}, {.threads = 3}, {.threads = 3, .pool = on_new_threads}};
  std::latch start(std::size(kinds));
  const auto work = [&](const sec::cpu_options& options) {
    sec::cpu ex(options);
    // So that even small work is shared out.
    sec::detail::cpu_access::state(ex).tuning.task_elements = options.threads == 3 ? 8 : 4096;
    start.arrive_and_wait();
    const std::string served = serve(ex, file, in);
    digests all = digests_from(ex, in);
    all["served"] = served;
    all["trained"] = train(ex, shared, in);
    return all;
  };
  std::vector<std::future<digests>> results;
  for (const sec::cpu_options& options : kinds) {
    results.push_back(std::async(std::launch::async, work, options));
  }
  const digests first = results[0].get();
  bool same = !first.at("served").empty();
  for (std::size_t i = 1; i < results.size(); ++i) {
    same = results[i].get() == first && same;
  }
  return same;
}

}  // namespace
}  // namespace test

int main() {
  const bool same = test::all_agree();
  std::puts(same ? "four executors at once agree" : "executors that ran at once disagree");
  return same ? 0 : 1;
}
