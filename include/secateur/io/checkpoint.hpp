#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "secateur/io/detail/checkpoint/reader.hpp"

namespace SECATEUR_NAMESPACE::io {

/// For reading a checkpoint into new memory.
struct load_options {
  io::placement placement = {};
  /// The caller's own criteria that the saved recipe names.
  criterion_table criteria = {};
};

/// For copying a checkpoint into the caller's tensors.
struct restore_options {
  /// If set, the model and the checkpoint must have the same state for each of the model's tensors.
  bool optimizer_state = true;
};

/// For `checkpoint::resume`, which restores the caller's tensors and returns the pruner.
struct resume_options {
  /// As in `restore_options`.
  bool optimizer_state = true;
  /// As in `load_options`.
  criterion_table criteria = {};
  /// The ranks that resume together, however many saved.
  distribution among = {};
};

/// A checkpoint, checked whole and memory-mapped. A damaged file or a newer version is an error.
class checkpoint {
 public:
  explicit checkpoint(const std::filesystem::path& path) : checkpoint(safetensors_file(path)) {}
  explicit checkpoint(safetensors_file file) : file_(std::move(file)) {
    detail::require_sealed(file_, "checkpoint");
    about_file([&] {
      if (const std::string_view list = detail::entry_of(file_, detail::model_key); !list.empty()) {
        model_ = detail::stored_model(file_, "", detail::parse_json(list));
      }
      if (const std::string_view text = detail::entry_of(file_, detail::pruner_key);
          !text.empty()) {
        pruner_ = detail::parse_json(text);
      }
    });
  }

  /// The saved tensors and optimizer state, as read-only views of the file.
  [[nodiscard]] const model& tensors() const& { return model_.views; }
  void tensors() const&& = delete;

  /// Where a tensor, or its optimizer state with this key, was saved from.
  [[nodiscard]] location saved_from(const std::string& name,
                                    const std::optional<std::string>& state = {}) const {
    if (const model_tensor* const found = tensors().find(name);
        found == nullptr || (state && !found->state.contains(*state))) {
      detail::fail(file_.path().string(), " has no ", state ? "state \"" + *state + "\" for " : "",
                   detail::named(name));
    }
    return model_.saved_from(name, state ? &*state : nullptr);
  }

  /// Views of the file. Every name of a shared weight has the same one.
  [[nodiscard]] named_masks masks() const& {
    named_masks all = detail::stored_masks(file_);
    if (has_pruner()) {
      const auto planned =
          about_file([&] { return detail::pruner_reader(file_, pruner_).tensors(); });
      for (const tensor_plan& tensor : planned) {
        if (const auto own = all.find(planned[tensor.owner].name); own != all.end()) {
          all.emplace(tensor.name, own->second);
        }
      }
    }
    return all;
  }
  void masks() const&& = delete;

  /// What `set_text` gave.
  [[nodiscard]] std::optional<std::string> text(const std::string& key) const {
    const auto found = file_.metadata().find(detail::text_prefix + key);
    return found != file_.metadata().end() ? std::optional(found->second) : std::nullopt;
  }

  [[nodiscard]] bool has_pruner() const { return !pruner_.is_null(); }

  /// Copies of the saved tensors, each in its place. Their `view()` is a model to train on.
  [[nodiscard]] snapshot load_tensors(const load_options& options = {}) const {
    return about_file([&] { return detail::mover(options.placement).copy_of(model_); });
  }

  /// The saved pruner, in its place.
  [[nodiscard]] pruner load_pruner(const load_options& options = {}) const {
    if (!has_pruner()) {
      detail::fail(file_.path().string(), " holds no pruner");
    }
    return about_file([&] {
      detail::mover moves(options.placement);
      return detail::pruner_access::make(
          detail::pruner_reader(file_, pruner_).read(options.criteria, moves));
    });
  }

  /// Writes the saved values into every tensor of a model, wherever it is: on the host or with the
  /// executor. A shard gets its slice. If one is missing, or has another type or shape, none
  /// changes.
  template <executor Executor>
  SECATEUR_INLINE void restore(Executor& ex, const model& into,
                               restore_options options = {}) const {
    const model saved = detail::slices_of(tensors(), into);
    detail::run_copies(ex, copies(ex, saved, into, options.optimizer_state));
  }

  /// Restores a model, and returns the pruner with its state beside the weights: both or neither.
  template <executor Executor>
  [[nodiscard]] SECATEUR_INLINE pruner resume(Executor& ex, const model& into,
                                              const resume_options& options = {}) const {
    detail::pruner_state state;
    model saved;
    std::vector<detail::tensor_copy> planned;
    const auto together = [&](const auto& work) {
      detail::lockstep(options.among.ranks, detail::lockstep::small_frame).run(work);
    };
    together([&](detail::lockstep& ranks) {
      state = detail::pruner_access::state(load_pruner(load_options{host{}, options.criteria}));
      ranks.expect_same(detail::fingerprint_of(detail::entry_of(file_, detail::checksum_key)),
                        "checkpoint");
    });
    state = detail::distribute_state(ex, state, into, options.among);
    together([&](detail::lockstep& /*ranks*/) {
      detail::require_fitting(ex, *state.plan, into);
      saved = detail::slices_of(tensors(), into);
      planned = copies(ex, saved, into, options.optimizer_state);
    });
    detail::run_copies(ex, planned);
    return detail::pruner_access::make(std::move(state));
  }

 private:
  template <class Executor>
  SECATEUR_INLINE std::vector<detail::tensor_copy> copies(Executor& ex, const model& saved,
                                                          const model& into,
                                                          bool with_state) const {
    const auto odd = with_state ? detail::odd_state::refuse : detail::odd_state::ignore_all;
    return detail::plan_copies(ex, saved, file_.path().string(), into, odd);
  }

  template <class Work>
  std::invoke_result_t<Work> about_file(const Work& work) const {
    return detail::about([&] { return file_.path().string(); }, work);
  }

  safetensors_file file_;
  detail::stored_model model_;
  nlohmann::json pruner_;
};

}  // namespace SECATEUR_NAMESPACE::io
