// What kernels.py calls: it opens a row, enters peers, and has them raced.

#include "rows.hpp"

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

namespace bench {
namespace {

struct row {
  std::string label;
  sec::dtype type;
  std::function<trial(sec::cpu&, sec::dtype)> make;
};

std::vector<row> all_rows;
std::optional<trial> opened;
std::vector<kit::contender> entered;
/// Wakes the threads of the contender whose turn it is, if they are not the executor's.
void (*wake_own_threads)() = nullptr;

kit::conditions conditions_of(const trial& what) {
  static const kit::conditions cold = kit::cold(executor());
  kit::conditions under = what.under ? *what.under : cold;
  under.patience_seconds = 0.6;
  under.before = [before = under.before] {
    if (before) {
      before();
    }
    if (const auto wake = std::exchange(wake_own_threads, nullptr)) {
      wake();
    }
  };
  return under;
}

/// In the cold, a limit's fastest form is found once for each size.
kit::limit fastest_form(const trial& what, bool afresh) {
  static std::map<std::tuple<std::string, std::int64_t>, std::size_t> known;
  const kit::limit& all = what.against;
  if (what.under) {
    return all;
  }
  const auto [entry, is_new] = known.try_emplace({all.name, all.bytes});
  if (is_new || afresh) {
    entry->second = kit::fastest(all.forms, conditions_of(what));
  }
  return {all.name, {all.forms[entry->second]}, all.bytes};
}

/// One executor serves every instruction set, so that they all have the same threads.
void use_instructions(sec::instruction_set instructions) {
  sec::detail::cpu_access::state(executor()).options.instructions = instructions;
}

}  // namespace

sec::cpu& executor() {
  static sec::cpu only;
  return only;
}

void add(const char* table, const std::string& name,
         const std::function<trial(sec::cpu&, sec::dtype)>& make, dtypes types) {
  for (const sec::dtype type : types) {
    all_rows.push_back({table + ("/" + name) + "/" + to_string(type), type, make});
  }
}

}  // namespace bench

using namespace bench;

extern "C" {

int thread_count() { return executor().threads(); }

/// "table/name/dtype", or null past the last.
const char* row_label(std::size_t index) {
  if (all_rows.empty()) {
    add_pruning_rows();
    add_quantization_rows();
    add_model_rows();
    add_small_rows();
  }
  return index < all_rows.size() ? all_rows[index].label.c_str() : nullptr;
}

/// Makes the inputs, and runs our work once, which leaves its results in the arrays.
void open_row(std::size_t index) {
  opened.reset();
  entered.clear();
  use_instructions(sec::best_instruction_set());
  const row& one = all_rows.at(index);
  const trial& what = opened.emplace(one.make(executor(), one.type));
  if (what.prepare) {
    what.prepare();
  }
  executor().release_scratch();
  what.run();
}

std::int64_t scratch_bytes() { return static_cast<std::int64_t>(executor().scratch_held()); }

const void* row_array(const char* name, std::int64_t* size) {
  const kit::bytes& found = opened.value().arrays.at(name);
  *size = found.size();
  return found.data();
}

bool has_instructions(int set) { return is_supported(static_cast<sec::instruction_set>(set)); }

void enter_ours(int set) {
  const auto instructions = static_cast<sec::instruction_set>(set);
  entered.push_back({to_string(instructions), opened.value().run, [=] {
                       use_instructions(instructions);
                       if (opened.value().prepare) {
                         opened.value().prepare();
                       }
                     }});
}

void enter_peer(const char* name, void (*run)(), void (*wake)()) {
  entered.push_back({name, run, [=] { wake_own_threads = wake; }});
}

using outcome_function = void (*)(const char* name, const kit::spread* ms, const kit::spread* ratio,
                                  const kit::spread* over_first, bool beats_limit);

/// Reports the limit and then each contender, and returns the name of the limit's form. `afresh`
/// chooses that form again.
const char* race_row(bool afresh, outcome_function report) {
  static kit::standings found;
  found = kit::race(fastest_form(opened.value(), afresh), entered, conditions_of(opened.value()));
  const auto tell = [&](const kit::result& one) {
    const kit::spread over_first = one.over(found.contenders.at(0));
    report(one.name.c_str(), &one.ms, &one.ratio, &over_first, one.beats_limit());
  };
  tell(found.limit);
  std::for_each(found.contenders.begin(), found.contenders.end(), tell);
  return found.form.c_str();
}

/// For the compiled peers.
void share_work(std::int64_t count, const void* context,
                void (*part)(const void* context, std::int64_t first, std::int64_t last)) {
  kit::share(executor(), count,
             [=](std::int64_t first, std::int64_t last) { part(context, first, last); });
}
}
