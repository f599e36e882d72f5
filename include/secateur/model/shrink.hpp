#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "secateur/model/channel_classes.hpp"
#include "secateur/model/pruner.hpp"

// A smaller dense model from one whose channels are pruned.

namespace SECATEUR_NAMESPACE {

/// A stretch of a consumer's inputs.
struct channel_source {
  /// A tensor whose output channels these are; any of a coupling serves. Empty for inputs that no
  /// tensor makes, such as the network's own, which all stay.
  std::string producer = {};
  /// The neighbouring inputs that each channel fills, as its pixels do after a flatten; with no
  /// producer, the number of inputs. Sources that leave it 0 share what the others leave.
  std::int64_t width = 0;
};

/// What reads some channels. Listing it states that a channel which is zero where it is made is
/// still zero here, as it is after ReLU, pooling or a normalisation of the same coupling.
struct consumer {
  /// A weight, which loses those inputs, or a vector with an entry for each of them. Empty for
  /// whatever needs all the channels: an output of the network, a sigmoid, a layer normalisation.
  std::string name = {};
  /// All of its inputs, in the order of their concatenation.
  std::vector<channel_source> sources = {};
  /// For a vector whose entries cannot bring a zero channel back, such as PReLU's slopes. Any other
  /// must be zero where it is cut.
  bool ignore_values = false;
};

struct shrunk_model {
  /// Every tensor, smaller or not, with its optimizer state and its new `groups`.
  snapshot tensors;
  /// By name, what stayed of each tensor that is smaller.
  std::map<std::string, shrink_plan> plans;
};

namespace detail {

/// The channels of a model's tensors, joined as its couplings, biases and consumers say.
class wiring {
 public:
  wiring(const model& given, const recipe& stated, const std::vector<consumer>& consumers)
      : tensors(describe(given)), is_maker(tensors.size()), must_be_zero(tensors.size()) {
    state_facts(stated, tensors);
    for (const tensor_plan& one : tensors) {
      about_tensor(one.name, [&] { add(one, given.at(one.name)); });
    }
    for (std::size_t c = 0; c < stated.couplings.size(); ++c) {
      about([c] { return concat("coupling ", c + 1); }, [&] { couple(stated.couplings[c]); });
    }
    for (std::size_t c = 0; c < consumers.size(); ++c) {
      about([c] { return concat("consumer ", c + 1); }, [&] { connect(consumers[c]); });
    }
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      if (!tensors[t].bias.empty()) {
        about_tensor(tensors[t].name, [&] { join_outputs(t, position(tensors[t].bias)); });
      }
    }
  }

  [[nodiscard]] int output_axis(std::size_t t) const {
    return is_transposed(tensors[t].kind) || tensors[t].kind == layer_kind::embedding ? 1 : 0;
  }
  [[nodiscard]] const channel_ids& outputs(std::size_t t) const { return along(t, output_axis(t)); }

  /// `nonzero[t]` says which outputs hold anything, for the tensors that make or shift channels.
  std::vector<shrink_plan> plans(const std::vector<std::vector<std::uint8_t>>& nonzero) {
    std::vector<bool> goes(classes_.size());
    for (const std::int64_t id : classes_.leaders(read_)) {
      goes[id] = true;
    }
    for (const std::int64_t id : classes_.leaders(needed_)) {
      goes[id] = false;
    }
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      const channel_ids made = classes_.leaders(is_maker[t] ? outputs(t) : channel_ids{});
      for (std::size_t i = 0; i < made.size(); ++i) {
        goes[made[i]] = goes[made[i]] && nonzero[t][i] == 0;
      }
    }
    channel_ids going = indices_from(0, classes_.size());
    std::erase_if(going, [&](std::int64_t id) { return !goes[id]; });
    std::vector<shrink_plan> result = classes_.plans(channels_, going);
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      result[t] = result[tensors[t].owner];
      const auto& kept = result[t].rows;
      for (std::int64_t i = 0; must_be_zero[t] && kept && i < std::ssize(nonzero[t]); ++i) {
        if (nonzero[t][i] != 0 && !std::binary_search(kept->begin(), kept->end(), i)) {
          fail(named(tensors[t].name), " is not zero at ", i,
               ", so that pruned channel still has an effect; couple it with the layer's weight");
        }
      }
    }
    return result;
  }

  std::vector<tensor_plan> tensors;
  std::vector<bool> is_maker;      ///< Weights whose outputs are wired.
  std::vector<bool> must_be_zero;  ///< Vectors that could shift a channel.

 private:
  [[nodiscard]] const channel_ids& along(std::size_t t, int axis) const {
    const tensor_channels& own = channels_[tensors[t].owner];
    return axis == 0 ? own.rows : own.columns;
  }

  [[nodiscard]] std::size_t position(const std::string& name) const {
    const auto found = positions_.find(name);
    if (found == positions_.end()) {
      fail("the model has no ", named(name));
    }
    if (tensors[found->second].shape.rank() == 0 || !tensors[found->second].is_floating) {
      fail(named(name), " has no floating channels");
    }
    return found->second;
  }

  void add(const tensor_plan& one, const model_tensor& given) {
    if (given.kind == one.kind && given.groups != one.groups) {
      fail("the model gives it ", given.groups, " groups but the recipe ", one.groups);
    }
    if (one.shard) {
      fail("a shard cannot shrink; gather it first");
    }
    if (one.groups != tensors[one.owner].groups) {
      fail("it shares its memory with ", named(tensors[one.owner].name), ", but not its groups");
    }
    const bool is_own = one.owner == channels_.size() && one.is_floating;
    positions_.emplace(one.name, channels_.size());
    tensor_channels& made = channels_.emplace_back();
    made.rows = classes_.add(is_own && one.shape.rank() > 0 ? one.shape[0] : 0);
    made.columns = classes_.add(is_own && one.shape.rank() > 1 ? one.shape[1] * one.groups : 0);
    made.groups = one.groups;
  }

  void note_outputs(std::size_t t) {
    (tensors[t].shape.rank() > 1 ? is_maker : must_be_zero)[t] = true;
  }

  void join_outputs(std::size_t a, std::size_t b) {
    if (outputs(a).size() != outputs(b).size()) {
      fail(named(tensors[a].name), " has ", outputs(a).size(), " output channels but ",
           named(tensors[b].name), " has ", outputs(b).size());
    }
    classes_.join(outputs(a), outputs(b));
    note_outputs(a);
    note_outputs(b);
  }

  void couple(const coupling& given) {
    if (given.names.empty()) {
      fail("it names no tensor");
    }
    const auto found = matching(given.names, tensors, [](const tensor_plan& one, bool /*whole*/) {
      return one.is_floating && one.shape.rank() > 0;
    });
    for (const std::size_t t : found) {
      join_outputs(found[0], t);
    }
  }

  /// The channel of each of a consumer's inputs.
  channel_ids spread(const consumer& given, std::int64_t inputs) {
    std::int64_t left = inputs;
    std::int64_t sharing = 0;
    for (const channel_source& source : given.sources) {
      const std::int64_t count =
          source.producer.empty() ? 1 : std::ssize(outputs(position(source.producer)));
      if (source.width < (source.producer.empty() ? 1 : 0) || source.width > inputs) {
        fail(named(given.name), " has ", inputs, " inputs, so a source",
             source.producer.empty() ? " with no producer" : "", " cannot have the width ",
             source.width);
      }
      left -= count * source.width;
      sharing += source.width == 0 ? count : 0;
    }
    if (sharing == 0 ? left != 0 : left < sharing || left % sharing != 0) {
      fail(named(given.name), " has ", inputs, " inputs, which the ", inputs - left + sharing,
           " of its sources do not fill evenly");
    }
    channel_ids result;
    for (const channel_source& source : given.sources) {
      const channel_ids made =
          source.producer.empty() ? classes_.add(1) : outputs(position(source.producer));
      for (const std::int64_t id : made) {
        result.insert(result.end(), source.width > 0 ? source.width : left / sharing, id);
      }
    }
    return result;
  }

  void connect(const consumer& given) {
    const std::size_t t = given.name.empty() ? 0 : position(given.name);
    const bool is_vector = !given.name.empty() && tensors[t].shape.rank() == 1;
    channel_ids& readers = given.name.empty() ? needed_ : read_;
    for (const channel_source& source : given.sources) {
      if (!source.producer.empty()) {
        const std::size_t from = position(source.producer);
        if (tensors[from].shape.rank() < 2) {
          fail(named(tensors[from].name), " is a vector; name the weight that makes the channels");
        }
        note_outputs(from);
        if (!is_vector) {
          readers.insert(readers.end(), outputs(from).begin(), outputs(from).end());
        }
      }
    }
    if (given.name.empty()) {
      return;
    }
    if (tensors[t].kind == layer_kind::embedding) {
      fail(named(given.name), " is an embedding, which reads no channels");
    }
    const channel_ids& inputs = along(t, input_axis(tensors[t]));
    const std::int64_t known = classes_.size();
    classes_.join(inputs, spread(given, std::ssize(inputs)));
    const channel_ids outside = indices_from(known, classes_.size() - known);
    needed_.insert(needed_.end(), outside.begin(), outside.end());
    must_be_zero[t] = must_be_zero[t] || (is_vector && !given.ignore_values);
    // Under another name, as that of a tied embedding, these inputs may be outputs.
    for (std::size_t other = 0; other < tensors.size() && !is_vector; ++other) {
      is_maker[other] = is_maker[other] || &outputs(other) == &inputs;
    }
  }

  channel_classes classes_;
  std::vector<tensor_channels> channels_;  ///< Empty but for owners.
  std::map<std::string, std::size_t> positions_;
  channel_ids read_;
  channel_ids needed_;
};

/// The model as it will be, but with the old pointers, which still tell shared weights apart.
inline model shrunk_layout(const model& given, const wiring& wired,
                           const std::map<std::string, shrink_plan>& plans) {
  model result;
  for (std::size_t t = 0; t < wired.tensors.size(); ++t) {
    const model_tensor& one = given.tensors()[t];
    model_tensor& made = result.add(one.name, one.values, one);
    made.kind = wired.tensors[t].kind;
    made.groups = wired.tensors[t].groups;
    if (const auto plan = plans.find(one.name); plan != plans.end()) {
      const checked_cut cut(one.values.shape(), plan->second);
      const auto narrow = [&](any_tensor& part) {
        if (part.shape() == one.values.shape()) {
          part = any_tensor(part.location(), part.data(), part.type(), cut.result, part.strides());
        } else if (part.size() > 1) {
          fail(named(one.name), " has optimizer state of shape ", part.shape(),
               ", which cannot shrink with it");
        }
      };
      narrow(made.values);
      for (auto& state : made.state) {
        narrow(state.second);
      }
      made.groups = cut.groups;
    }
  }
  return result;
}

inline namespace SECATEUR_BASELINE {

template <class Executor>
struct shrink_part {
  Executor& ex;
  const model& before;
  const std::map<std::string, shrink_plan>& plans;

  any_buffer operator()(const model_part& part) const {
    const model_tensor& old = before.at(part.tensor.name);
    const any_tensor& from = part.state != nullptr ? old.state.at(*part.state) : old.values;
    if (from.shape() == part.values.shape()) {
      return capture_part<Executor>{ex, false}(part);
    }
    auto bytes = backend<Executor>::make_buffer(ex, bytes_in(part.values));
    secateur::shrink(ex, from, plans.at(old.name),
                     shaped_like(part.values, bytes.space(), bytes.data()));
    return any_buffer(std::move(bytes));
  }
};

}  // namespace SECATEUR_BASELINE
}  // namespace detail

inline namespace SECATEUR_BASELINE {

/// A copy of a masked model without the channels that are zero in every weight of their coupling
/// and that a consumer reads. It computes what the model does, if the consumers are all there are.
/// Of the recipe only the couplings and layers count.
///
/// Zero channels stay where groups would be unequal or a tensor empty. It is an error if a bias or
/// another coupled vector is not zero in a channel that goes.
template <executor Executor>
[[nodiscard]] shrunk_model shrink(Executor& ex, const model& tensors, const recipe& given,
                                  const std::vector<consumer>& consumers) {
  detail::wiring wired(tensors, given, consumers);
  std::vector<std::vector<std::uint8_t>> nonzero(wired.tensors.size());
  for (std::size_t t = 0; t < nonzero.size(); ++t) {
    if (wired.is_maker[t] || wired.must_be_zero[t]) {
      const model_tensor& one = tensors.tensors()[t];
      nonzero[t] = detail::about_tensor(one.name, [&] {
        return detail::nonzero_channels(ex, one.values, wired.output_axis(t),
                                        wired.tensors[t].groups);
      });
    }
  }
  shrunk_model result;
  std::vector<shrink_plan> plans = wired.plans(nonzero);
  for (std::size_t t = 0; t < plans.size(); ++t) {
    const tensor_plan& one = wired.tensors[t];
    if (one.is_floating && one.shape.rank() > 0 && shrunk_shape(one.shape, plans[t]) != one.shape) {
      result.plans.emplace(one.name, std::move(plans[t]));
    }
  }
  result.tensors =
      detail::snapshot_access::make(detail::shrunk_layout(tensors, wired, result.plans),
                                    detail::shrink_part<Executor>{ex, tensors, result.plans});
  ex.wait();
  return result;
}

/// The same by a pruner's masks and recipe. It masks a copy, and only reads the model.
template <executor Executor>
[[nodiscard]] shrunk_model shrink(Executor& ex, const model& tensors, pruner& pruning,
                                  const std::vector<consumer>& consumers) {
  snapshot masked(ex, tensors);
  pruning.apply(ex, masked.view());
  return secateur::shrink(ex, masked.view(), pruning.recipe(), consumers);
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
