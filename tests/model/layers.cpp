// What the kinds and axes of tensors decide.

#include <algorithm>
#include <utility>

#include <secateur/io/checkpoint.hpp>

#include "model/network.hpp"
#include "model/on_ranks.hpp"

namespace test {
namespace {

using sec::layer_kind;

sec::recipe json_recipe(const std::string& rules, const std::string& more = "") {
  return sec::io::parse_recipe(R"({"rules": [)" + rules + "]" + more + "}");
}

/// Experts of very different sizes, both as one stack and as plain linear layers "0", "1" and "2".
struct experts {
  static constexpr std::int64_t count = 3;

  experts(bool is_transposed, std::int64_t outputs, std::int64_t inputs)
      : transposed(is_transposed), out(outputs), in(inputs) {
    random source(31);
    numbers weights(count * out * in);
    numbers gradients = weights;
    for (std::int64_t e = 0; e < count; ++e) {
      numbers w = draw(source, distribution::gaussian, {out, in}, sec::dtype::float32);
      const numbers g = draw(source, distribution::gaussian, {out, in}, sec::dtype::float32);
      for (std::int64_t i = 0; i < out * in; ++i) {
        weights[place(e, i)] = w[i] *= 1 << 4 * e;
        gradients[place(e, i)] = g[i];
      }
      const std::string name = std::to_string(e);
      const sec::any_tensor gradient = apart.own(name + ".g", tensor(g, {out, in}));
      apart.add(name, w, {out, in}, layer_of(layer_kind::linear, 1, name + ".b")).gradient =
          gradient;
      apart.add(name + ".b", numbers(out, 1), {out});
    }
    const extents shape = transposed ? extents{count, in, out} : extents{count, out, in};
    const auto kind =
        transposed ? layer_kind::stacked_transposed_linear : layer_kind::stacked_linear;
    const sec::any_tensor gradient = stack.own("g", tensor(gradients, shape));
    stack.add("w", weights, shape, layer_of(kind, 1, "b")).gradient = gradient;
    stack.add("b", numbers(count * out, 1), {count, out});
  }

  /// Where element i of expert e lies in the stack.
  [[nodiscard]] std::int64_t place(std::int64_t e, std::int64_t i) const {
    return e * out * in + (transposed ? i % in * out + i / in : i);
  }

  void check_alike(executor& ex) const {
    numbers weights(count * out * in);
    numbers biases;
    for (std::int64_t e = 0; e < count; ++e) {
      const numbers w = apart.read(ex, std::to_string(e));
      for (std::int64_t i = 0; i < out * in; ++i) {
        weights[place(e, i)] = w[i];
      }
      const numbers b = apart.read(ex, std::to_string(e) + ".b");
      biases.insert(biases.end(), b.begin(), b.end());
    }
    CHECK(stack.read(ex, "w") == weights);
    CHECK(stack.read(ex, "b") == biases);
  }

  bool transposed;
  std::int64_t out;
  std::int64_t in;
  network stack;
  network apart;
};

TEST_CASE("a stack of experts is pruned and quantized as its experts would be apart") {
  executor ex;
  for (const char* const rule :
       {R"("sparsity": 0.35)", R"("per_row": 0.4)", R"("pattern": "2:4")",
        R"("by": "taylor", "sparsity": 0.5)", R"("by": "l1", "sparsity": 0.5)",
        R"("by": "l2", "sparsity": 0.7, "min_kept": 2, "count": "weights")",
        R"("by": "l1", "sparsity": 0.3, "multiple_of": 3)",
        R"("by": "taylor", "unit": "channel", "sparsity": 0.3)",
        R"("by": "l1", "unit": "group:3", "per_row": 0.5)",
        R"("by": "l1", "unit": "block:2x2", "sparsity": 0.5)", R"("quantize": {"bits": 3})",
        R"("quantize": {"bits": 3, "per": "tensor"})",
        R"("quantize": {"bits": 3, "per": "group:4"})", R"("quantize": {"format": "mxfp4"})"}) {
    for (const bool transposed : {false, true}) {
      if (!transposed && !std::is_same_v<space, sec::host>) {
        continue;  // it would reach no other kernel
      }
      CAPTURE(std::string(rule));
      CAPTURE(transposed);
      experts both(transposed, 7, 12);
      const sec::recipe given = json_recipe(std::string(R"({"kinds": "linear", )") + rule + "}",
                                            R"(, "schedule": {"curve": "linear", "rounds": 2})");
      for (network* const net : {&both.stack, &both.apart}) {
        sec::pruner pruning(ex, net->model, given);
        sec::run_rounds(ex, pruning, net->model, {});
        for (const sec::model_tensor& one : net->model.tensors()) {
          pruning.evaluate(ex, one.name, one.values, one.values);
        }
      }
      both.check_alike(ex);
    }
  }
}

TEST_CASE("the outputs of transposed experts are ranked alike on every path") {
  for (named_executor& named : executors()) {
    INFO(named.name);
    for (const auto& size : {std::pair(35, 5), std::pair(1, 9), std::pair(2, 530)}) {
      experts both(true, size.first, size.second);
      for (network* const net : {&both.stack, &both.apart}) {
        sec::pruner(named.ex, net->model, json_recipe(R"({"per_row": 0.6})"))
            .step(named.ex, net->model);
      }
      both.check_alike(named.ex);
    }
  }
}

TEST_CASE("Wanda ranks each expert by its own inputs, and refuses one that had none") {
  executor ex;
  random source(32);
  const sec::recipe given = json_recipe(R"({"by": "wanda", "per_row": 0.5})");
  for (const bool transposed : {false, true}) {
    experts both(transposed, 5, 8);
    sec::pruner stacked(ex, both.stack.model, given);
    sec::pruner separate(ex, both.apart.model, given);
    for (const std::ptrdiff_t e : {0, 2, 1}) {
      CHECK_ERROR(
          e == 0 ? "seen none" : "layer 1 of tensor \"w\" is ranked by wanda, but its inputs",
          stacked.tighten(ex, both.stack.model));
      const numbers rows = draw(source, distribution::gaussian, {2, 8}, sec::dtype::float32);
      numbers padded(48);
      std::copy(rows.begin(), rows.end(), padded.begin() + 16 * e);
      stacked.accumulate_inputs(ex, "w", tensor(padded, {3, 2, 8}).view());
      separate.accumulate_inputs(ex, std::to_string(e), tensor(rows, {2, 8}).view());
    }
    CHECK_ERROR("the 3 layers of the stack on axis 0",
                stacked.accumulate_inputs(ex, "w", tensor(numbers(24), {3, 8}).view()));
    const sec::io::checkpoint saved(
        sec::io::safetensors_file::from_bytes(sec::io::checkpoint_writer().add(stacked).bytes()));
    saved.load_pruner(sec::io::load_options{sec::host{}}).step(ex, both.stack.model);
    separate.step(ex, both.apart.model);
    both.check_alike(ex);
  }
}

TEST_CASE("ranks that each hold some experts prune as one process does") {
  for (const char* const rule : {R"({"sparsity": 0.4})", R"({"per_row": 0.5})",
                                 R"({"by": "taylor", "unit": "channel", "sparsity": 0.5})"}) {
    on_ranks(2, [&](const sec::communicator& ranks) {
      executor ex;
      experts both(true, 4, 6);
      sec::model parts = both.stack.model;
      const sec::shard part{0, ranks.rank(), 3};
      const auto cut = [&](const sec::any_tensor& whole) {
        return sec::detail::slice_of(whole, part,
                                     sec::detail::with_extent(whole.shape(), 0, 1 + ranks.rank()));
      };
      for (const char* const name : {"w", "b"}) {
        parts.at(name).values = cut(parts.at(name).values);
        parts.at(name).shard = part;
      }
      parts.at("w").gradient = cut(parts.at("w").gradient.value());
      sec::pruner sharded(ex, parts, json_recipe(rule), sec::distribution{ranks});
      sec::pruner whole(ex, both.stack.model, json_recipe(rule));
      CHECK(sharded.tighten(ex, parts).pruned == whole.tighten(ex, both.stack.model).pruned);
      if (auto gathered = sharded.gathered(ex)) {
        CHECK(mask_text(ex, *gathered, "w") == mask_text(ex, whole, "w"));
      }
    });
  }
}

TEST_CASE("what a stack cannot do is refused by name") {
  executor ex;
  experts both(false, 4, 4);
  sec::model& net = both.stack.model;
  CHECK_ERROR("\"w\": fpgm cannot rank the outputs of a stack",
              sec::plan_for(net, json_recipe(R"({"by": "fpgm", "sparsity": 0.5})")));
  CHECK_ERROR(
      "\"w\" cannot shrink",
      sec::shrink(ex, net, sec::recipe{}, {sec::consumer{"w", {sec::channel_source{"", 4}}}}));
  const auto with_axes = [&](const std::string& axes) {
    return sec::plan_for(net, json_recipe(R"({"per_row": 0.5})",
                                          R"(, "layers": {"names": "w", "axes": )" + axes + "}"));
  };
  CHECK_ERROR("\"w\": per_row needs the layers of a stack on axis 0",
              with_axes(R"({"output": 0, "input": 2, "batch": 1})"));
  CHECK_ERROR("axes must differ", with_axes(R"({"output": 2, "input": -1})"));
  CHECK_ERROR("has no axis 3", with_axes(R"({"output": 3, "input": 1})"));
  CHECK_ERROR("axes: \"input\" is missing", with_axes(R"({"output": 1})"));
  CHECK(with_axes(R"({"output": -1, "input": -2, "batch": 0})")[0].axes ==
        sec::layer_axes{2, 1, 0});
  net.at("w").shard = sec::shard{1, 0, 8};
  CHECK_ERROR("a share of each layer of a stack",
              sec::plan_for(net, json_recipe(R"({"sparsity": 0.5})")));
}

TEST_CASE("per_row ranks each output's weights, unless it is given an axis") {
  executor ex;
  const auto mask = [&](const sec::tensor_options& options, const sec::per_row& budget) {
    network net;
    net.add("w", {1, 2, 4, 3, 5, 8, 6, 7}, {4, 2}, options);
    sec::pruner pruning(ex, net.model, recipe_of(rule_of(budget)));
    pruning.step(ex, net.model);
    return mask_text(ex, pruning, "w");
  };
  const sec::per_row half{0.5};
  sec::tensor_options turned;
  turned.axes = sec::layer_axes{1, 0};
  CHECK(mask(layer_of(layer_kind::linear), half) == "01100101");
  CHECK(mask(layer_of(layer_kind::embedding), half) == "01100101");
  CHECK(mask(layer_of(layer_kind::transposed_linear), half) == "00001111");
  CHECK(mask(turned, half) == "00001111");
  CHECK(mask(layer_of(layer_kind::transposed_linear), sec::per_row{0.5, 0}) == "01100101");
  CHECK(mask(layer_of(layer_kind::transposed_convolution, 2), half) == "00110110");
}

/// For each tensor, "p" if it is pruned and "q" if it is quantized.
std::string fates(const sec::model& net, const std::string& rules, const std::string& more = "") {
  std::string text;
  for (const sec::tensor_plan& one : sec::plan_for(net, json_recipe(rules, more))) {
    text += std::string(one.pruned_in ? "p" : "") + (one.scaled_in ? "q" : "") + ",";
  }
  return text;
}

TEST_CASE("gains, biases and other tensors that are no weights need their full names") {
  network net;
  for (const layer_kind kind :
       {layer_kind::linear, layer_kind::gain, layer_kind::bias, layer_kind::auxiliary}) {
    net.add(to_string(kind), numbers(4, 1), {2, 2}, layer_of(kind));
  }
  CHECK(fates(net.model, R"({"sparsity": 0.5, "quantize": {}})") == "pq,,,,");
  CHECK(fates(net.model, R"({"names": ["*", "gain"], "sparsity": 0.5})") == "p,p,,,");
  CHECK(fates(net.model, R"({"sparsity": 0.5})",
              R"(, "layers": {"names": "aux*", "kind": "linear"})") == "p,,,p,");
  CHECK_ERROR("only a full name selects", fates(net.model, R"({"names": "g*", "sparsity": 0.5})"));
}

TEST_CASE("whole rows of an embedding or a head go only by its full name") {
  network net;
  net.add("table", numbers(24, 1), {6, 4}, layer_of(layer_kind::embedding));
  net.add("mix", numbers(16, 1), {4, 4}, layer_of(layer_kind::linear));
  net.add("head", numbers(24, 1), {6, 4}, layer_of(layer_kind::head));
  const auto l1 = [&](const std::string& more, const std::string& rest = "") {
    return fates(net.model, R"({"by": "l1", "sparsity": 0.5)" + more + "}", rest);
  };
  CHECK(l1("") == ",p,,");
  CHECK(l1(R"(, "quantize": {})") == "q,pq,q,");
  CHECK(l1(R"(, "kinds": "linear")") == ",p,,");
  CHECK(l1(R"(, "names": "*")") == "p,p,,");  // the table loses columns
  CHECK(l1(R"(, "names": ["*", "head"])") == "p,p,p,");
  for (const std::string unit : {"channel:0", "group:4", "group:64", "block:2x4", "tensor"}) {
    CHECK(l1(R"(, "names": "*", "unit": ")" + unit + '"') == ",p,,");
    CHECK(l1(R"(, "names": "table", "unit": ")" + unit + '"') == "p,,,");
  }
  CHECK(l1(R"(, "unit": "group:2")") == "p,p,p,");
  CHECK(l1("", R"(, "couplings": {"names": ["table", "mix"]})") == "p,p,,");
  CHECK(fates(net.model, R"({"pattern": "2:4"})") == "p,p,p,");
  CHECK(fates(net.model, R"({"quantize": {}}, {"by": "l1", "sparsity": 0.5})") == "q,p,q,");
  CHECK(fates(net.model,
              R"({"by": "l1", "sparsity": 0.5, "quantize": {}}, {"by": "l2", "sparsity": 0.5})") ==
        "q,p,q,");
  CHECK_ERROR("to prune tensor \"head\" so, give its full name", l1(R"(, "names": "h*")"));

  net.model.add("tied", net.model.at("table").values, layer_of(layer_kind::linear));
  CHECK(l1(R"(, "kinds": "linear")") == ",p,,,");
  CHECK(l1(R"(, "names": "tied")") == "p,,,p,");
}

TEST_CASE("a global budget leaves each tensor a unit, unless it is told otherwise") {
  executor ex;
  const auto faint_after = [&](const std::string& rule) {
    network net;
    net.add("faint", {1, 1, 3, 4, 2, 2}, {3, 2});
    net.add("strong", {10, 20, 30, 40, 50, 60}, {3, 2});
    sec::pruner pruning(ex, net.model, json_recipe("{" + rule + "}"));
    const sec::budget_report report = pruning.next_round(ex, net.model).budgets.at(0);
    CHECK(report.reached == report.target);
    return mask_text(ex, pruning, "faint");
  };
  CHECK(faint_after(R"("by": "l1", "global": 0.5)") == "001100");
  CHECK(faint_after(R"("by": "l1", "global": 0.5, "count": "weights")") == "001100");
  CHECK(faint_after(R"("global": 0.5)") == "000100");
  CHECK(faint_after(R"("by": "l1", "global": 0.5, "may_empty": true)") == "000000");
  CHECK(faint_after(R"("global": 1)") == "000000");
  CHECK_ERROR("most possible is 4; each tensor keeps a unit",
              faint_after(R"("by": "l1", "global": 0.9)"));
}

struct counted_ranks {
  sec::communicator ranks;
  int* sums;

  [[nodiscard]] int rank() const { return ranks.rank(); }
  [[nodiscard]] int size() const { return ranks.size(); }
  template <class T>
  void sum(std::span<T> values) const {
    ++*sums;
    ranks.sum(values);
  }
  void broadcast(std::span<std::byte> bytes, int root) const { ranks.broadcast(bytes, root); }
};

TEST_CASE("ranks keep that unit too, and spend no exchange on it where it is not needed") {
  on_ranks(2, [](const sec::communicator& ranks) {
    executor ex;
    network net;
    const sec::shard part{0, ranks.rank(), 2};
    net.add("faint", {1.0 + ranks.rank(), 0.5}, {1, 2}).shard = part;
    net.add("strong", {10.0 + ranks.rank(), 20}, {1, 2}).shard = part;
    const auto round = [&](const std::string& rule) {
      int sums = 0;
      sec::pruner pruning(ex, net.model, json_recipe(rule),
                          sec::distribution{counted_ranks{ranks, &sums}});
      pruning.tighten(ex, net.model);
      return std::pair(mask_text(ex, pruning, "faint") + mask_text(ex, pruning, "strong"), sums);
    };
    CHECK(round(R"({"global": 0.375})") == round(R"({"global": 0.375, "may_empty": true})"));
    CHECK(round(R"({"global": 0.5})").first == (ranks.rank() == 0 ? "0001" : "1011"));
  });
}

TEST_CASE("axes and unmasked state last through rounds, rewinding and a checkpoint") {
  executor ex;
  network net;
  sec::tensor_options options = layer_of(layer_kind::head);
  options.axes = sec::layer_axes{1, 0};
  options.unmasked_state = {"basis"};
  for (const char* const key : {"basis", "moment"}) {
    options.state.emplace(key, net.own(key, tensor({1, 1, 1, 1}, {2, 2})));
  }
  net.add("w", {1, 2, 4, 3}, {2, 2}, options);
  sec::pruner pruning(ex, net.model, recipe_of(rule_of(sec::per_row{0.5})));
  pruning.set_rewind_point(ex, net.model);
  const sec::io::checkpoint saved(sec::io::safetensors_file::from_bytes(
      sec::io::checkpoint_writer().add(ex, net.model).add(pruning).bytes()));
  const sec::model_tensor& stored = saved.tensors().at("w");
  CHECK((stored.kind == options.kind && stored.axes == options.axes));
  CHECK(stored.unmasked_state == options.unmasked_state);
  pruning = saved.resume(ex, net.model);
  CHECK(pruning.recipe_version() == 2);
  pruning.step(ex, net.model);
  pruning.rewind(ex, net.model);
  CHECK(net.read(ex, "basis") == numbers{1, 1, 1, 1});
  CHECK(net.read(ex, "moment") == numbers{0, 0, 1, 1});
}

TEST_CASE("a round refuses gradients or inputs that are all zero, if it would prune by them") {
  executor ex;
  for (const std::string unit : {"element", "channel"}) {
    network net;
    const sec::any_tensor gradient = net.own("g", tensor({0, 0, 0, -0.0, 0, 0, 0, 0}, {4, 2}));
    net.add("w", {8, 7, 6, 5, 4, 3, 2, 1}, {4, 2}).gradient = gradient;
    sec::pruner pruning(
        ex, net.model,
        json_recipe(R"({"by": "taylor", "sparsity": 0.5, "unit": ")" + unit + "\"}"));
    CHECK_ERROR("\"w\" is ranked by taylor, but its gradient is all zero",
                pruning.step(ex, net.model));
    pruning.accumulate(ex, net.model);
    CHECK_ERROR("accumulate batches that reach it", pruning.step(ex, net.model));
    CHECK((pruning.steps() == 0 && mask_text(ex, pruning, "w") == "11111111"));

    net.write(ex, "g", numbers(8, 1));
    pruning.accumulate(ex, net.model);
    pruning.tighten(ex, net.model, 0.5);
    net.write(ex, "g", {0, 0, 0, 0, 0, 0, 1, 1});  // only where the weights are gone
    CHECK(pruning.tighten(ex, net.model, 0.5).pruned == 2);
    CHECK_ERROR("its gradient is all zero", pruning.tighten(ex, net.model));
  }
  network net;
  net.add("w", {4, 3, 2, 1}, {2, 2});
  sec::pruner pruning(ex, net.model, json_recipe(R"({"by": "wanda", "per_row": 0.5})"));
  pruning.accumulate_inputs(ex, "w", tensor({}, {0, 2}).view());
  CHECK_ERROR("\"w\" is ranked by wanda, but its inputs had no rows", pruning.step(ex, net.model));
}

TEST_CASE("ranks refuse zero gradients together, and only if no shard has any other") {
  on_ranks(2, [](const sec::communicator& ranks) {
    executor ex;
    network net;
    const sec::any_tensor gradient = net.own("g", tensor({0, 0}, {1, 2}));
    sec::model_tensor& weight = net.add("w", {2, 1}, {1, 2});
    weight.gradient = gradient;
    weight.shard = sec::shard{0, ranks.rank(), 2};
    sec::pruner pruning(ex, net.model, recipe_of(rule_of(sec::sparsity{0.25}, "taylor")),
                        sec::distribution{ranks});
    CHECK_ERROR("\"w\" is ranked by taylor, but", pruning.step(ex, net.model));
    net.write(ex, "g", numbers(2, ranks.rank()));
    CHECK(pruning.next_round(ex, net.model).pruned == 1);
  });
}

TEST_CASE("activations of no rows give no range") {
  executor ex;
  network net;
  net.add("w", {1}, {1, 1});
  sec::pruner pruning(ex, net.model, json_recipe(R"({"quantize_activations": {}})"));
  const sec::any_tensor none = net.own("none", tensor({}, {0, 1}));
  pruning.forward_activations(ex, "w", none, none);
  CHECK(!pruning.activation_qat(ex, "w").has_params());
}

}  // namespace
}  // namespace test
