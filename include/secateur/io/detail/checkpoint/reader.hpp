#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "secateur/io/detail/checkpoint/placement.hpp"
#include "secateur/io/detail/checkpoint/writer.hpp"

// Turns the entries of a checkpoint back into models and a pruner's state.

namespace SECATEUR_NAMESPACE::detail {

inline location read_device(json_fields& fields) {
  const std::optional<location> where = io::parse_location(fields.need<std::string>("device"));
  if (!where) {
    json_fields::refuse("device", fields.at("device"), "cpu or cuda:N");
  }
  return *where;
}

inline const io::stored_tensor& entry_at(const io::safetensors_file& file,
                                         const std::string& name) {
  const io::stored_tensor* const found = file.find(name);
  if (found == nullptr) {
    fail("the entry ", in_quotes(name), " is missing");
  }
  return *found;
}

/// Leaves so much room that counting on, or merging, cannot overflow.
inline std::int64_t read_count(json_fields fields, const char* key) {
  const auto count = fields.need<std::int64_t>(key);
  if (count < 0 || count > std::int64_t{1} << 56) {
    json_fields::refuse(key, count, "a count from 0 to 2^56");
  }
  return count;
}

template <class Layer>
void read_layer(json_fields& fields, Layer& layer) {
  layer.kind = json_fields::as_choice("kind", fields.at("kind"), layer_kind::auxiliary);
  layer.groups = fields.need<std::int64_t>("groups");
  layer.bias = fields.need<std::string>("bias");
}

/// Views of a file's tensors, and where each was saved from.
struct stored_model {
  stored_model() = default;
  stored_model(const io::safetensors_file& file, const std::string& prefix,
               const nlohmann::json& list)
      : prefix_(prefix) {
    for (const nlohmann::json& item : list) {
      json_fields fields(item);
      const auto name = fields.need<std::string>("name");
      const auto part = [&](json_fields& own, const std::string* state) {
        const std::string entry = entry_name(prefix, name, state);
        devices_[entry] = read_device(own);
        return entry_at(file, own.get<std::string>("same_as").value_or(entry)).tensor();
      };
      tensor_options options;
      read_layer(fields, options);
      options.pinned_to_host = fields.need<bool>("pinned");
      options.axes = read_axes(fields);
      for (const nlohmann::json* key : fields.list("unmasked_state")) {
        options.unmasked_state.insert(json_fields::as<std::string>("unmasked_state", *key));
      }
      if (const nlohmann::json* const states = fields.find("state")) {
        for (const auto& state : states->items()) {
          json_fields own(state.value());
          options.state.emplace(state.key(), part(own, &state.key()));
        }
      }
      views.add(name, part(fields, nullptr), std::move(options));
    }
  }

  [[nodiscard]] location saved_from(const std::string& tensor, const std::string* state) const {
    return devices_.at(entry_name(prefix_, tensor, state));
  }

  model views;

 private:
  std::string prefix_;
  std::map<std::string, location> devices_;
};

/// Carries out a placement.
class mover {
 public:
  explicit mover(io::placement where) : where_(std::move(where)) {}

  /// Calls `use(destination)` for an entry that was saved from this place.
  template <class User>
  auto to_place_of(location saved, bool pinned, const User& use) {
    const location chosen = pinned ? host{} : where_.of(saved);
    if (chosen.is_host()) {
      host_destination home;
      return use(home);
    }
    if (!opened_.contains(chosen.gpu().ordinal)) {
      opened_.emplace(chosen.gpu().ordinal, gpu_destination{program_gpus.open(chosen.gpu())});
    }
    return use(opened_.at(chosen.gpu().ordinal));
  }

  snapshot copy_of(const stored_model& stored, bool on_host = false) {
    return snapshot_access::make(stored.views, [&](const model_part& part) {
      const location saved = stored.saved_from(part.tensor.name, part.state);
      const bool pinned = part.tensor.pinned_to_host ||
                          stays_behind(saved, stored.saved_from(part.tensor.name, nullptr));
      return to_place_of(saved, on_host || pinned, [&](auto& place) {
        return any_buffer(place.copy_of(part.values.data(), bytes_in(part.values)));
      });
    });
  }

 private:
  io::placement where_;
  std::map<int, gpu_destination> opened_;
};

class pruner_reader {
 public:
  pruner_reader(const io::safetensors_file& file, const nlohmann::json& object)
      : file_(file), fields_(object) {}

  std::vector<tensor_plan> tensors() {
    std::vector<tensor_plan> result;
    std::set<std::string> names;
    std::int64_t elements = 0;
    for (const nlohmann::json* item : fields_.list("tensors")) {
      json_fields fields(*item);
      tensor_plan& tensor = result.emplace_back();
      tensor.name = fields.need<std::string>("name");
      read_layer(fields, tensor);
      if (!is_counts(fields.at("shape"))) {
        json_fields::refuse("shape", fields.at("shape"), "a list of extents");
      }
      tensor.shape = fields.at("shape").get<std::vector<std::uint64_t>>();
      tensor.local_shape = tensor.shape;
      tensor.axes = read_axes(fields).value_or(axes_of(tensor.kind, tensor.shape.rank()));
      elements += tensor.shape.size();
      if (elements > std::int64_t{1} << 60) {
        fail("the pruner's tensors have more than 2^60 elements");
      }
      if (!names.insert(tensor.name).second) {
        fail("the pruner has ", named(tensor.name), " twice");
      }
      tensor.is_floating = fields.need<bool>("floating");
      tensor.owner = fields.need<std::size_t>("owner");
      if (tensor.owner >= result.size() || result[tensor.owner].owner != tensor.owner ||
          result[tensor.owner].shape != tensor.shape) {
        fail(named(tensor.name), " cannot share the weight at position ", tensor.owner);
      }
    }
    return result;
  }

  pruner_state read(const criterion_table& own, mover& moves) {
    nlohmann::json stated = fields_.at("recipe");
    const int version = json_fields(stated).get<int>("version").value_or(1);
    if (version < 1 || version > recipe_version) {
      fail("its recipe has version ", version, "; this release reads versions 1 to ",
           recipe_version);
    }
    stated.erase("version");
    recipe given = recipe_from(stated, own, nullptr, version);
    for (rule& one : given.rules) {
      settle_criterion(one.by);
    }
    const auto planned = std::make_shared<const plan>(std::move(given), tensors(), version);
    const auto step = fields_.need<std::int64_t>("step");
    if (step < 0 || step == std::numeric_limits<std::int64_t>::max()) {
      json_fields::refuse("step", step, "a count of steps");
    }
    tensor_states<host> states = quantizers("", *planned);
    const io::named_masks masks = stored_masks(file_);
    for (std::size_t t = 0; t < states.size(); ++t) {
      const tensor_plan& tensor = planned->tensors[t];
      if (tensor.owner != t || !tensor.pruned_in) {
        continue;
      }
      entry_at(file_, mask_prefix + tensor.name);
      const mask_view<host>& bits = masks.at(tensor.name);
      require_same_shape(named(tensor.name).c_str(), tensor.shape, "its mask", bits.shape());
      states[t].bits.emplace(ex_, bits);
      if (planned->traits(t).statistic != statistic_of::nothing || planned->rule_of(t).regrow) {
        states[t].statistic = read_statistic(*planned, t);
      }
    }
    pruner_state state{planned, std::move(states), host{}, step, nullptr};
    state = moves.to_place_of(read_device(fields_), false, [&](auto& place) {
      return state.where == place.space() ? std::move(state) : copy_state(place, state);
    });
    if (const nlohmann::json* const found = fields_.find("rewind")) {
      json_fields rewind(*found);
      const bool on_host = rewind.need<bool>("on_host");
      snapshot copy = moves.copy_of({file_, rewind_prefix, rewind.at("model")}, on_host);
      state.origin = std::make_shared<const rewind_point>(
          rewind_point{std::move(copy), on_host, quantizers(rewind_prefix, *planned)});
    }
    return state;
  }

 private:
  /// A name that may be the caller's or built in means what it did to the program that saved it.
  void settle_criterion(any_criterion& by) {
    const nlohmann::json* const names = fields_.find("built_in");
    const std::string name = by.name();
    if (names != nullptr && names->contains(name)) {
      by = any_criterion(name);
    } else if (criterion_access::built_in(by) && is_open_name(name)) {
      fail("its criterion \"", name, "\" is not the built-in one, so it needs a criterion_table");
    }
  }

  std::optional<statistic<host>> read_statistic(const plan& planned, std::size_t t) {
    const std::string name =
        criterion_access::entry_prefix(planned.rule_of(t).by) + planned.tensors[t].name;
    if (file_.find(name) == nullptr) {
      return std::nullopt;
    }
    require_rows(name, planned.statistic_shape(t).size());
    const json_fields numbers = counts(name);
    statistic<host> sums = new_statistic(ex_, planned, t);
    sums.restore(ex_, entry_at(file_, name).view(), read_count(numbers, "batches"),
                 numbers.has("samples") ? read_count(numbers, "samples") : 0);
    if (planned.measures_activations(t)) {
      require_possible(ex_, sums, planned.traits(t).is_signed);
    }
    return sums;
  }

  json_fields counts(const std::string& name) {
    return json_fields(json_fields(fields_.at("counts")).at(name));
  }

  /// A copy, since a file's tensors may have any alignment.
  template <class T>
  tensor_view<const T> values(const std::string& name) {
    const any_tensor stored = entry_at(file_, name).tensor();
    if (stored.type() != storage_type_of<T>) {
      fail("the entry ", in_quotes(name), " is ", stored.type(), ", not ", storage_type_of<T>);
    }
    copies_.push_back(host_destination::copy_of(stored.data(), bytes_in(stored)));
    return {static_cast<const T*>(copies_.back().data()), stored.shape()};
  }

  void read_qat(const std::string& prefix, const std::string& name, any_qat_state<host>& any) {
    json_fields numbers = counts(prefix + name);
    const observer_state<host> seen{values<float>(prefix + "ranges/" + name),
                                    values<float>(prefix + "chosen_ranges/" + name),
                                    values<std::int64_t>(prefix + "counts/" + name),
                                    read_count(numbers, "batches"),
                                    read_count(numbers, "non_finite"),
                                    !numbers.need<bool>("observing")};
    any.set_quantizing(numbers.need<bool>("quantizing"));
    any.visit([&](auto& state) {
      auto& watcher = state.observer();
      watcher.restore(ex_, seen);
      if (file_.find(prefix + "scales/" + name) != nullptr) {
        state.set_params(
            params(prefix, name, watcher.grid(), watcher.unit(), watcher.units().shape()));
      }
    });
    copies_.clear();
  }

  quant_params<host> params(const std::string& prefix, const std::string& name,
                            const any_grid& grid, const unit& by, const shape& extents) {
    const auto scales = values<float>(prefix + "scales/" + name);
    const auto outer = values<float>(prefix + "tensor_scale/" + name);
    require_same_shape("a tensor scale", {}, "the saved one", outer.shape());
    return grid.is_integer()
               ? quant_params<host>(ex_, grid, by, extents, scales,
                                    values<float>(prefix + "zero_points/" + name))
               : quant_params<host>(ex_, grid, by, extents, scales, nvfp4_scale{outer[0]});
  }

  /// A shape costs a file nothing to state, so memory is taken only for values that it holds.
  void require_rows(const std::string& name, std::int64_t rows, std::int64_t each = 1) const {
    const std::int64_t size = entry_at(file_, name).size();
    if (size / each != rows) {
      fail("the entry ", in_quotes(name), " has ", size, " values, but must have ", each,
           " for each of ", rows, " units");
    }
  }

  void require_saved(const std::string& prefix, const std::string& name, const quantization& how,
                     const unit& by, const shape& extents) const {
    const std::int64_t units = unit_layout(by, extents).count();
    require_rows(prefix + "ranges/" + name, units, 2);
    const auto require_bins = [&]<class Policy>(const Policy& policy) {
      if constexpr (!range_policy<Policy>) {
        if (by.spans_tensor()) {
          require_rows(prefix + "counts/" + name, units, std::int64_t{2} * policy.bins);
        }
      }
    };
    std::visit(require_bins, how.observer.value_or(min_max{}));
  }

  tensor_states<host> quantizers(const std::string& prefix, const plan& planned) {
    for (std::size_t t = 0; t < planned.tensors.size(); ++t) {
      const tensor_plan& tensor = planned.tensors[t];
      const rule& own = planned.rule_of(t);
      if (tensor.owner == t && tensor.scaled_in && own.quantize) {
        require_saved(prefix + "weights/", tensor.name, *own.quantize, *tensor.scaled_in,
                      tensor.shape);
      }
      if (own.quantize_activations) {
        require_saved(prefix + "activations/", tensor.name, *own.quantize_activations,
                      whole_tensor{}, {});
      }
    }
    tensor_states<host> states = new_quantizers(ex_, planned);
    for (std::size_t t = 0; t < states.size(); ++t) {
      const std::string& name = planned.tensors[t].name;
      about_tensor(name, [&] {
        if (auto& own = states[t].weights) {
          read_qat(prefix + "weights/", name, *own);
        }
        if (auto& own = states[t].activations) {
          read_qat(prefix + "activations/", name, *own);
        }
      });
    }
    return states;
  }

  const io::safetensors_file& file_;
  json_fields fields_;
  cpu ex_{cpu_options{1}};
  std::vector<buffer<host>> copies_;
};

}  // namespace SECATEUR_NAMESPACE::detail
