#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include <secateur/io/checkpoint.hpp>

#include "masks.hpp"

namespace native {

/// Where the first tensor that the plan works on is. The pruner refuses any that is elsewhere.
inline sec::location location_of(const sec::model& tensors,
                                 const std::vector<sec::tensor_plan>& plan) {
  for (const sec::tensor_plan& one : plan) {
    if (one.pruned_in || one.scaled_in) {
      return tensors.at(one.name).values.location();
    }
  }
  return tensors.tensors().empty() ? sec::location() : tensors.tensors()[0].values.location();
}

/// Replicas of a module call one pruner from several threads.
class shared_pruner {
 public:
  explicit shared_pruner(sec::pruner pruner) : pruner_(std::move(pruner)) {}

  /// Returns `work(pruner)`. Whoever holds the lock never waits for the GIL.
  template <class Work>
  auto locked(const Work& work) {
    const std::lock_guard lock(mutex_);
    return work(pruner_);
  }
  /// Returns `work(executor, pruner)`.
  template <class Work>
  auto on(sec::location where, const Work& work) {
    return run_on(where, [&](auto& ex) {
      const std::lock_guard lock(mutex_);
      return work(ex, pruner_);
    });
  }
  /// The same, with the model's weights.
  template <class Work>
  auto on(const held_model& model, const Work& work) {
    return on(locked([&](sec::pruner& p) { return location_of(model.tensors, p.plan()); }), work);
  }
  sec::location location() {
    return locked([](sec::pruner& p) { return p.location(); });
  }

 private:
  std::mutex mutex_;
  sec::pruner pruner_;
};

using pruner_ptr = std::unique_ptr<shared_pruner>;

inline pruner_ptr make_pruner(const held_model& model, const std::string& json) {
  const sec::recipe given = sec::io::parse_recipe(json);
  return run_on(location_of(model.tensors, sec::plan_for(model.tensors, given)), [&](auto& ex) {
    return std::make_unique<shared_pruner>(sec::pruner(ex, model.tensors, given));
  });
}

/// Fake-quantizes a weight or a batch of activations. `gate`, if given, holds ones, and gets the
/// factor that the gradient passes through with.
inline void fake_quantize(shared_pruner& self, const std::string& name, bool activations,
                          bool training, nb::handle input, nb::handle output, nb::handle gate) {
  array_holder arrays;
  const sec::any_tensor in = arrays.view(input);
  const sec::any_tensor out = arrays.view(output);
  const auto passed = gate.is_none() ? std::nullopt : std::optional(arrays.view(gate));
  self.on(in.location(), [&](auto& ex, sec::pruner& p) {
    if (!activations) {
      training ? p.forward(ex, name, in, out) : p.evaluate(ex, name, in, out);
      return passed ? p.backward(ex, name, in, *passed, *passed) : void();
    }
    auto& state = p.activation_qat(ex, name);
    const auto values = in.view(ex.space());
    training ? state.forward(ex, values, out.view(ex.space()))
             : state.evaluate(ex, values, out.view(ex.space()));
    if (passed) {
      state.backward(ex, values, passed->view(ex.space()), passed->view(ex.space()));
    }
  });
}

template <class T>
nb::bytes bytes_in(const sec::tensor_view<const T>& values) {
  return nb::bytes(values.data(), static_cast<std::size_t>(values.size()) * sizeof(T));
}

inline nb::dict describe(const sec::quant_params<>& params) {
  nb::dict fields;
  fields["grid"] = to_string(params.grid());
  fields["shape"] = extents_of(params.units().grid());
  fields["scales"] = bytes_in(params.scales());
  fields["zero_points"] = bytes_in(params.zero_points());
  fields["tensor_scale"] = params.tensor_scale()[0];
  return fields;
}

inline std::map<std::string, sec::quantized_tensor<>> convert(shared_pruner& self,
                                                              const held_model& model) {
  return self.on(model, [&](auto& ex, sec::pruner& p) {
    sec::cpu home{sec::cpu_options{1}};
    std::map<std::string, sec::quantized_tensor<>> result;
    for (const auto& one : p.convert(ex, model.tensors)) {
      result.emplace(one.first, one.second.to(home));
    }
    return result;
  });
}

inline std::optional<sec::quant_params<>> params_of(shared_pruner& self, const std::string& name,
                                                    bool activations) {
  return self.on(self.location(), [&](auto& ex, sec::pruner& p) {
    sec::cpu home{sec::cpu_options{1}};
    const auto& state = activations ? p.activation_qat(ex, name) : p.weight_qat(ex, name);
    return state.has_params() ? std::optional(state.params().to(home)) : std::nullopt;
  });
}

/// For each tensor: its name, its owner's, its shape, and whether it has a mask, scales for its
/// weights, scales for its activations, and a Taylor criterion.
inline nb::list describe_plan(shared_pruner& self) {
  const auto given = self.locked([](sec::pruner& p) { return std::pair(p.plan(), p.recipe()); });
  nb::list all;
  for (const sec::tensor_plan& one : given.first) {
    const sec::rule* const own = one.rule ? &given.second.rules[*one.rule] : nullptr;
    all.append(nb::make_tuple(one.name, given.first[one.owner].name,
                              nb::tuple(nb::cast(extents_of(one.shape))), one.pruned_in.has_value(),
                              one.scaled_in.has_value(), own && own->quantize_activations,
                              own && own->by.is_taylor()));
  }
  return all;
}

inline void bind_results(nb::module_& scope) {
  nb::class_<sec::budget_report>(scope, "BudgetReport")
      .def_ro("rule", &sec::budget_report::rule)
      .def_ro("tensors", &sec::budget_report::tensors)
      .def_ro("total", &sec::budget_report::total)
      .def_ro("target", &sec::budget_report::target)
      .def_ro("reached", &sec::budget_report::reached);
  nb::class_<sec::round_report>(scope, "RoundReport")
      .def_ro("step", &sec::round_report::step)
      .def_ro("budgets", &sec::round_report::budgets)
      .def_ro("weights", &sec::round_report::weights)
      .def_ro("pruned", &sec::round_report::pruned);
  nb::class_<sec::quant_params<>>(scope, "Params").def("describe", describe);
  using packed = sec::quantized_tensor<>;
  nb::class_<packed>(scope, "Quantized")
      .def_prop_ro("shape", [](const packed& self) { return extents_of(self.shape()); })
      .def_prop_ro("codes", [](const packed& self) { return bytes_in(self.codes()); })
      .def_prop_ro("params", [](const packed& self) { return self.params(); })
      .def("dequantize", [](const packed& self, nb::handle array) {
        array_holder arrays;
        const sec::any_tensor out = arrays.view(array);
        run_on(out.location(), [&](auto& ex) { sec::dequantize(ex, self.to(ex), out); });
      });
}

inline void bind_pruner(nb::module_& scope) {
  using self_type = shared_pruner;
  using model = const held_model&;
  const auto read = [](auto get) { return [get](self_type& self) { return self.locked(get); }; };
  nb::class_<self_type>(scope, "Pruner")
      .def_static("make", make_pruner)
      .def("copy", read([](sec::pruner& p) { return std::make_unique<self_type>(p); }))
      .def("plan", describe_plan)
      .def("recipe", read([](sec::pruner& p) { return sec::io::recipe_json(p.recipe()); }))
      .def("steps", read([](sec::pruner& p) { return p.steps(); }))
      .def("is_finished", read([](sec::pruner& p) { return p.is_finished(); }))
      .def("device", read([](sec::pruner& p) { return to_string(p.location()); }))
      .def("rewind_state", read([](sec::pruner& p) {
             std::optional<std::vector<std::string>> names;
             if (p.rewind_point() != nullptr) {
               const sec::model saved = p.rewind_point()->view();
               names.emplace();
               for (const sec::model_tensor& one : saved.tensors()) {
                 if (!one.state.empty()) {
                   names->push_back(one.name);
                 }
               }
             }
             return names;
           }))
      .def("set_observing",
           [](self_type& self, bool on) { self.locked([=](auto& p) { p.set_observing(on); }); })
      .def("set_quantizing",
           [](self_type& self, bool on) { self.locked([=](auto& p) { p.set_quantizing(on); }); })
      .def("step",
           [](self_type& self, model m) {
             return self.on(m, [&](auto& ex, auto& p) { return p.step(ex, m.tensors); });
           })
      .def("next_round",
           [](self_type& self, model m) {
             return self.on(m, [&](auto& ex, auto& p) { return p.next_round(ex, m.tensors); });
           })
      .def("tighten",
           [](self_type& self, model m, double fraction) {
             return self.on(m,
                            [&](auto& ex, auto& p) { return p.tighten(ex, m.tensors, fraction); });
           })
      .def("apply", [](self_type& self,
                       model m) { self.on(m, [&](auto& ex, auto& p) { p.apply(ex, m.tensors); }); })
      .def("apply_to_gradients",
           [](self_type& self, model m) {
             self.on(m, [&](auto& ex, auto& p) { p.apply_to_gradients(ex, m.tensors); });
           })
      .def("accumulate",
           [](self_type& self, model m) {
             self.on(m, [&](auto& ex, auto& p) { p.accumulate(ex, m.tensors); });
           })
      .def("set_rewind_point",
           [](self_type& self, model m, bool on_host) {
             self.on(m, [&](auto& ex, auto& p) {
               p.set_rewind_point(ex, m.tensors, sec::snapshot_options{on_host});
             });
           })
      .def("rewind",
           [](self_type& self, model m) {
             self.on(m, [&](auto& ex, auto& p) { p.rewind(ex, m.tensors); });
           })
      .def("reinitialize",
           [](self_type& self, model m, std::uint64_t seed) {
             self.on(m, [&](auto& ex, auto& p) { p.reinitialize(ex, m.tensors, seed); });
           })
      .def("mask_of",
           [](self_type& self, const std::string& name) {
             return self.on(self.location(),
                            [&](auto& ex, auto& p) { return any_mask{p.mask_of(ex, name)}; });
           })
      .def("set_mask",
           [](self_type& self, const std::string& name, const any_mask& given) {
             self.on(self.location(), [&](auto& ex, sec::pruner& p) {
               given.with(ex, [&](const auto& bits) { p.set_mask(ex, name, bits); });
             });
           })
      .def("fake_quantize", fake_quantize, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none())
      .def("params_of", params_of)
      .def("convert", convert);
}

}  // namespace native
