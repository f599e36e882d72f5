#include <algorithm>
#include <memory>
#include <optional>
#include <variant>

#include <secateur/io/mask_file.hpp>
#include <secateur/io/recipe_file.hpp>
#include <secateur/model.hpp>

#include "masked_output.hpp"
#include "quantized_output.hpp"

namespace cli {
namespace {

/// A file does not say what its tensors are, so this goes by rank and by the usual names.
sec::layer_kind usual_kind(const stored_tensor& tensor, bool has_bias) {
  if (tensor.shape.size() > 2) {
    return tensor.shape.size() <= 5 ? sec::layer_kind::convolution : sec::layer_kind::other;
  }
  return !has_bias && is_named_as_embedding(tensor.name) ? sec::layer_kind::embedding
                                                         : sec::layer_kind::linear;
}

/// A tensor that is no weight. Scales become a vector, which a rule selects only by its full name.
sec::any_tensor bystander(const stored_tensor& tensor) {
  if (const auto type = tensor.floating_dtype(); type && tensor.shape.size() > 1) {
    return flat_view(tensor.bytes, *type);
  }
  return tensor.type() && tensor.shape.size() <= sec::max_rank
             ? tensor.tensor()
             : sec::any_tensor(sec::host{}, tensor.bytes.data(), sec::storage_type::uint8,
                               {tensor.bytes.size()});
}

sec::model describe_model(const safetensors_model& file, const safetensors_model* gradients) {
  sec::model result;
  for (const stored_tensor& tensor : file.tensors()) {
    if (!is_weight(file, tensor)) {
      result.add(tensor.name, bystander(tensor));
    } else {
      const stored_tensor* const bias = sibling_bias(file, tensor);
      result.add(
          tensor.name, view_of(tensor),
          {.kind = usual_kind(tensor, bias != nullptr), .bias = bias != nullptr ? bias->name : ""});
    }
    const stored_tensor* const gradient =
        gradients != nullptr ? gradients->find(tensor.name) : nullptr;
    if (gradient != nullptr && gradient->floating_dtype()) {
      result.at(tensor.name).gradient = view_of(*gradient);
    }
  }
  return result;
}

/// Tensors are quantized one at a time, so the pruner need not hold observers for them all.
sec::recipe with_least_state(sec::recipe given) {
  for (sec::rule& one : given.rules) {
    if (one.quantize) {
      one.quantize = sec::quantization{sec::int_grid{}, sec::whole_tensor{}};
    }
  }
  return given;
}

grid_choice choice_for(const sec::quantization& given, const sec::unit& per) {
  const auto for_one_batch = []<class Policy>(const Policy& policy) -> observer_choice {
    if constexpr (sec::range_policy<Policy>) {
      return sec::min_max{};
    } else {
      return policy;
    }
  };
  return {given.grid, per, std::visit(for_one_batch, given.observer.value_or(sec::min_max{}))};
}

class recipe_run {
 public:
  explicit recipe_run(const recipe_options& options)
      : options_(options),
        ex_({.threads = options.threads}),
        engine_(make_engine(ex_, options)),
        recipe_(sec::io::read_recipe(options.recipe)),
        file_(open_unpacked(options.input)),
        gradients_(options.gradients.empty()
                       ? nullptr
                       : std::make_unique<safetensors_model>(open_unpacked(options.gradients))),
        model_(describe_model(file_, gradients_.get())),
        plan_(checked_plan()),
        out_(file_, options),
        masked_(ex_, out_),
        quantized_(ex_, *engine_, out_) {}

  void run() {
    std::optional<sec::pruner> pruning;
    if (options_.prunes && any_rule(has_budget)) {
      out_.bar().advance(0, "ranking");
      pruned_model done = engine_->prune(with_least_state(recipe_), model_);
      note_shortfalls(done.report);
      pruning = std::move(done.pruner);
    }
    sec::io::named_masks masks;
    for (const sec::tensor_plan& tensor : plan_) {
      const sec::mask<>* const bits =
          pruning && tensor.pruned_in ? &pruning->mask_of(ex_, tensor.name) : nullptr;
      if (bits != nullptr) {
        masks.emplace(tensor.name, bits->view());
      }
      if (bits != nullptr || tensor.scaled_in) {
        write(tensor, bits);
      }
    }
    if (!options_.masks.empty() && !options_.dry_run) {
      sec::io::write_masks(out_.batch(), options_.masks, masks);
    }
    out_.commit();
    report();
  }

 private:
  static bool has_budget(const sec::rule& one) {
    return !std::holds_alternative<std::monostate>(one.budget);
  }
  template <class Test>
  [[nodiscard]] bool any_rule(const Test& test) const {
    return std::any_of(recipe_.rules.begin(), recipe_.rules.end(), test);
  }

  [[nodiscard]] std::vector<sec::tensor_plan> checked_plan() const {
    require_apart(file_, gradients_.get(), options_);
    require_apart(options_.recipe, "--masks", options_.masks);
    require_apart(options_.recipe, "OUT", options_.output);
    if (options_.prunes && any_rule([](const sec::rule& one) { return one.by.is_taylor(); }) !=
                               static_cast<bool>(gradients_)) {
      throw usage_error("--grads FILE and a recipe that ranks by taylor go together");
    }
    std::vector<sec::tensor_plan> plan = sec::plan_for(model_, recipe_);
    if (std::none_of(plan.begin(), plan.end(), [&](const sec::tensor_plan& one) {
          return one.scaled_in || (options_.prunes && one.pruned_in);
        })) {
      throw std::runtime_error(options_.recipe + " leaves no weights to " +
                               (options_.prunes ? "prune or quantize" : "quantize"));
    }
    return plan;
  }

  void note_shortfalls(const sec::round_report& round) {
    for (const sec::budget_report& budget : round.budgets) {
      if (budget.reached != budget.target) {
        const bool in_units = recipe_.rules[budget.rule].count == sec::counting::units;
        out_.note("rule " + std::to_string(budget.rule + 1) + " pruned " + grouped(budget.reached) +
                  " of the " + counted(budget.total, in_units ? "unit" : "weight") + " of " +
                  (budget.tensors.size() > 1 ? counted(std::ssize(budget.tensors), "tensor")
                                             : budget.tensors[0]) +
                  ", not " + grouped(budget.target) + ", since units go whole and in multiples");
      }
    }
  }

  void write(const sec::tensor_plan& planned, const sec::mask<>* bits) {
    const stored_tensor& tensor = *file_.find(planned.name);
    const sec::rule* const own = planned.rule ? &recipe_.rules[*planned.rule] : nullptr;
    const bool follows = own == nullptr || !(has_budget(*own) || own->quantize);
    nlohmann::ordered_json figures{{"kind", to_string(planned.kind)}, {"rule", nullptr}};
    if (!follows) {
      figures["rule"] = planned.rule.value_or(0) + 1;
    }
    std::vector<std::string> row{tensor.name, tensor.shape_text(), to_string(planned.kind),
                                 follows ? "follows" : figures["rule"].dump()};
    pruned_totals result;
    std::vector<std::string> grid{"", ""};
    if (own != nullptr && own->quantize && planned.scaled_in) {
      const sec::any_view<> before = model_.at(tensor.name).values.view();
      std::vector<std::byte> kept(bits != nullptr ? tensor.bytes.size() : 0);
      sec::any_view<> values = before;
      if (bits != nullptr) {
        values = sec::any_view{kept.data(), before.dtype(), before.shape()};
        sec::apply(ex_, *bits, before, values);
      }
      const quantized_totals rounded =
          quantized_.write(tensor, values, choice_for(*own->quantize, *planned.scaled_in));
      result = {rounded.weights, bits != nullptr ? sec::count_pruned(ex_, *bits) : 0, rounded.zeros,
                squared_norm(ex_, before), rounded.signal};
      grid = {to_string(own->quantize->grid), rounded.snr_text()};
      figures["grid"] = grid[0];
      figures.update(rounded.json());
      rounded_ += rounded.weights;
    } else {
      result = masked_.write(tensor, bits->view());
    }
    total_.add(result);
    figures.update(result.json());
    entries_.push_back(describe(tensor, figures));
    row.insert(row.end(),
               {percent(result.sparsity()), percent(result.norm_kept()), grid[0], grid[1]});
    rows_.push_back(std::move(row));
  }

  void report() {
    if (!options_.prunes && any_rule(has_budget)) {
      out_.note("the recipe also prunes, which only secateur prune does");
    }
    if (any_rule([](const sec::rule& one) { return one.quantize_activations.has_value(); })) {
      out_.note("activations are not in the file, so they were not quantized");
    }
    rows_.push_back({"total", grouped(total_.weights), "", "", percent(total_.sparsity()),
                     percent(total_.norm_kept()), "", ""});
    for (std::vector<std::string>& row : rows_) {
      row.resize(rounded_ > 0 ? row.size() : row.size() - 2);
    }
    nlohmann::ordered_json total = total_.json();
    quantized_.report_size(file_, total);
    out_.report(options_, entries_, total, rows_,
                "Pruned " + grouped(total_.pruned) + " and quantized " + grouped(rounded_) +
                    " of " + counted(total_.weights, "weight"),
                4);
  }

  const recipe_options& options_;
  sec::cpu ex_;
  std::unique_ptr<engine> engine_;
  sec::recipe recipe_;
  safetensors_model file_;
  std::unique_ptr<safetensors_model> gradients_;
  sec::model model_;
  std::vector<sec::tensor_plan> plan_;
  rewrite out_;
  masked_output masked_;
  quantized_output quantized_;
  pruned_totals total_;
  std::int64_t rounded_ = 0;
  nlohmann::ordered_json entries_ = nlohmann::ordered_json::array();
  table rows_{{"tensor", "shape", "kind", "rule", "sparsity", "norm kept", "grid", "SNR"}};
};

}  // namespace

void run(const recipe_options& options) { recipe_run(options).run(); }

}  // namespace cli
