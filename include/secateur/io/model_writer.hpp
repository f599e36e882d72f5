#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "secateur/io/detail/model_folder/rewritten_file.hpp"
#include "secateur/io/detail/model_folder/target.hpp"
#include "secateur/io/detail/packed/record.hpp"
#include "secateur/io/packed_file.hpp"

namespace SECATEUR_NAMESPACE {
namespace io {

/// For `model_writer`.
struct model_writer_options {
  /// Allows `replace` and `pack`, and takes a packed source by the tensors that it unpacks to. New
  /// bytes then wait on the target's disk until `finish` lays the files out anew.
  bool changes_tensors = false;
  /// Does all the rest, but leaves the batch alone.
  bool dry_run = false;
  /// Files of the folder, such as "config.json", that are not copied but come from `write_file`.
  std::vector<std::filesystem::path> own_files = {};
};

/// Writes a model again with new values: the same files, headers and offsets, byte for byte. With
/// `changes_tensors` the files may get other tensors, and the index follows. It holds no tensor in
/// memory.
///
/// The target is the same kind of thing as the source was opened as (a file, an index or a folder),
/// and may be the source itself. A folder's other files are copied, except hidden ones and weights
/// in other formats. The source and the batch must outlive the writer.
class model_writer {
 public:
  model_writer(file_batch& batch, const safetensors_model& source,
               const std::filesystem::path& target, const model_writer_options& options = {})
      : batch_(options.dry_run ? nullptr : &batch),
        source_(&source),
        target_(source, target, options.own_files),
        changes_tensors_(options.changes_tensors) {
    if (batch_ != nullptr) {
      target_.begin(batch);
    }
    for (const safetensors_file& file : source.files()) {
      shards_.push_back({&file, batch_ != nullptr ? &batch.add(target_.path_of(file)) : nullptr});
      list_tensors(shards_.size() - 1);
      if (!changes_tensors_) {
        shards_.back().write(0, file.header_bytes());
      }
    }
    if (!changes_tensors_) {
      copy_index();
    }
  }

  [[nodiscard]] const safetensors_model& source() const { return *source_; }

  /// The name, dtype and shape of each tensor that the calls below take, in name order.
  [[nodiscard]] std::vector<const stored_tensor*> tensors() const {
    std::vector<const stored_tensor*> all;
    all.reserve(places_.size());
    for (const auto& [name, at] : places_) {
      all.push_back(at.old);
    }
    return all;
  }
  /// One of them; null if there is none of that name.
  [[nodiscard]] const stored_tensor* find(std::string_view name) const {
    const auto found = places_.find(name);
    return found != places_.end() ? found->second.old : nullptr;
  }

  /// Gives the next bytes of a tensor. Each tensor gets all its bytes, in order, or none.
  void append(std::string_view name, std::span<const std::byte> bytes) {
    const auto found = places_.find(name);
    if (found == places_.end() || (found->second.is_replaced && found->second.done == 0) ||
        bytes.size() > detail::data_bytes_of(*found->second.old) - found->second.done) {
      detail::fail("the model has no tensor \"", name, "\" with room for ", bytes.size(),
                   " more bytes");
    }
    place& at = found->second;
    if (!changes_tensors_) {
      write_in_place(at, bytes);
    } else if (!bytes.empty()) {
      const run held = spool(at, bytes);
      if (!at.is_replaced) {
        put(at, {piece{*at.old}});
      }
      at.pieces[0].runs.push_back(held);
    }
    at.done += bytes.size();
  }

  /// Puts any number of tensors in the place of one, and in its file. Their bytes need not outlast
  /// the call. A name that the model then has twice is an error of `finish`.
  void replace(std::string_view name, const std::vector<stored_tensor>& tensors) {
    place& at = replaceable(name);
    std::vector<piece> pieces;
    for (const stored_tensor& one : tensors) {
      detail::raise_if(detail::check_stored_size(one, one.bytes.size(), path_of(at)));
      pieces.push_back({{one.name, one.dtype, one.shape}, {spool(at, one.bytes)}});
    }
    put(at, std::move(pieces));
  }

  /// Makes a tensor a dense one of the same dtype and shape, with the bytes that `make()` gives.
  /// Only `finish` calls that, so they take no room on the disk meanwhile.
  void replace_later(std::string_view name, std::function<std::vector<std::byte>()> make) {
    place& at = replaceable(name);
    put(at, {piece{*at.old, {}, std::move(make)}});
  }

  /// Stores a tensor as a `bitmask_tensor`, `two_of_four_tensor`, `csr_tensor` or
  /// `quantized_tensor` of as many elements, which makes its file a packed one. Returns the bytes
  /// of its parts.
  template <detail::storable_packed Packed>
  std::int64_t pack(std::string_view name, Packed tensor) {
    const stored_tensor& old = *replaceable(name).old;
    if (!old.floating_dtype() || old.size() != tensor.shape().size()) {
      detail::fail("tensor ", detail::in_quotes(name), " is ", old.dtype, " ", old.shape_text(),
                   ", which a packed tensor of shape ", tensor.shape(), " cannot stand for");
    }
    return add_record(detail::packed_record(old, std::move(tensor)));
  }

  /// Sets an entry in the metadata of the file that has a tensor which `pack` has stored.
  void annotate(std::string_view name, const std::string& key, std::string text) {
    const auto found = places_.find(name);
    if (is_finished_ || found == places_.end() || !found->second.is_replaced) {
      detail::fail("tensor ", detail::in_quotes(name),
                   " takes a note only between pack and finish");
    }
    shards_[found->second.shard].text[key] = std::move(text);
  }

  /// Writes one of the `own_files`.
  void write_file(const std::filesystem::path& name, std::string_view content) {
    if (batch_ != nullptr) {
      batch_->add(target_.folder() / name, std::as_bytes(std::span(content)));
    }
  }

  /// Copies each tensor that was given no bytes. Call it before the batch commits; a second call
  /// does nothing. `on_tensor(name)` follows each tensor of a file that is laid out anew.
  void finish(const std::function<void(std::string_view)>& on_tensor = {}) {
    for (const auto& [name, at] : places_) {
      if (const std::uint64_t all = detail::data_bytes_of(*at.old); at.done > 0 && at.done < all) {
        detail::fail("tensor \"", name, "\" was given ", at.done, " of its ", all, " bytes");
      }
    }
    if (is_finished_) {
      return;
    }
    file_bytes_ = 0;
    changes_tensors_ ? lay_out(on_tensor) : fill_in();
    is_finished_ = true;
  }

  /// Of the safetensors files, with their headers, once it is finished. A dry run counts them too.
  [[nodiscard]] std::int64_t file_bytes() const { return static_cast<std::int64_t>(file_bytes_); }
  /// Whether the target is in the source's folder.
  [[nodiscard]] bool is_in_place() const { return target_.is_in_source_folder(); }

  /// The files of a folder, relative to it, that hold the old weights in another form. They are
  /// neither copied nor changed.
  [[nodiscard]] const std::vector<std::filesystem::path>& other_weights() const {
    return target_.sides().other_weights;
  }

  /// Likewise, the weights in subfolders. They are copied as they are.
  [[nodiscard]] const std::vector<std::filesystem::path>& weights_in_subfolders() const {
    return target_.sides().weights_in_subfolders;
  }

  /// Likewise, the symbolic links that were not copied because they lead to no file, or out of the
  /// model's folder.
  [[nodiscard]] const std::vector<std::filesystem::path>& skipped_links() const {
    return target_.sides().skipped_links;
  }

 private:
  using run = detail::spooled_run;
  using piece = detail::new_tensor;
  using shard = detail::rewritten_file;

  /// A tensor of the source, and what becomes of it.
  struct place {
    const stored_tensor* old = nullptr;
    std::size_t shard = 0;
    std::shared_ptr<const detail::packed_description> packed = {};  ///< It then owns `old`.
    std::uint64_t done = 0;
    bool is_replaced = false;
    std::vector<piece> pieces = {};
  };

  void list_tensors(std::size_t number) {
    shard& one = shards_[number];
    std::set<const stored_tensor*> parts;
    const auto add = [&](place at) {
      if (const std::string_view name = at.old->name; !places_.emplace(name, at).second) {
        fail_taken(number, name);
      }
    };
    if (changes_tensors_) {
      one.text = one.old->metadata();
      one.is_changed = one.text.contains(detail::packed_version_key) &&
                       packed_file(*one.old).is_packed();  // which checks all that is carried over
    }
    for (const auto& [key, json] : one.text) {
      if (one.is_changed && key.starts_with(detail::packed_description_prefix)) {
        const auto packed = std::make_shared<const detail::packed_description>(
            detail::description_reader::read(key.substr(detail::packed_description_prefix.size()),
                                             json)
                .value());
        const std::vector<const stored_tensor*> own = detail::parts_of(*packed, *one.old);
        parts.insert(own.begin(), own.end());
        add({&packed->tensor, number, packed});
      }
    }
    for (const stored_tensor& tensor : one.old->tensors()) {
      if (!parts.contains(&tensor)) {
        add({&tensor, number});
      }
    }
  }

  [[nodiscard]] std::string path_of(const place& at) const {
    return shards_[at.shard].old->path().string();
  }

  [[noreturn]] void fail_taken(std::size_t number, std::string_view name) const {
    detail::fail(shards_[number].old->path().string(), ": the tensor name ",
                 detail::in_quotes(name), " is taken");
  }

  void copy_index() {
    if (batch_ != nullptr && source_->is_sharded()) {
      batch_->add(target_.entry(), detail::mapped_file(source_->entry()).bytes());
    }
  }

  void write_in_place(const place& at, std::span<const std::byte> bytes) const {
    const shard& one = shards_[at.shard];
    one.write(static_cast<std::uint64_t>(at.old->bytes.data() - one.old->bytes().data()) + at.done,
              bytes);
  }

  void fill_in() {
    for (auto& [name, at] : places_) {
      if (at.done == 0) {
        write_in_place(at, at.old->bytes);
        at.done = at.old->bytes.size();
      }
    }
    for (const shard& one : shards_) {
      file_bytes_ += one.old->bytes().size();
    }
  }

  place& replaceable(std::string_view name) {
    if (!changes_tensors_) {
      detail::fail("cannot replace tensor ", detail::in_quotes(name), " without changes_tensors");
    }
    const auto found = places_.find(name);
    if (found == places_.end() || found->second.is_replaced) {
      detail::fail("the model has no tensor ", detail::in_quotes(name), " left to replace");
    }
    return found->second;
  }

  void put(place& at, std::vector<piece> pieces) {
    if (is_finished_) {
      detail::fail("cannot change tensor ", detail::in_quotes(at.old->name), " after finish");
    }
    shard& one = shards_[at.shard];
    if (at.packed) {
      one.text.erase(detail::concat(detail::packed_description_prefix, at.old->name));
    }
    one.is_changed = at.is_replaced = true;
    at.pieces = std::move(pieces);
  }

  std::int64_t add_record(const detail::packed_record& record) {
    const std::string& name = record.description().tensor.name;
    replace(name, record.parts());
    record.describe_in(shards_[places_.at(name).shard].text);
    std::int64_t bytes = 0;
    for (const stored_tensor& part : record.parts()) {
      bytes += std::ssize(part.bytes);
    }
    return bytes;
  }

  run spool(const place& at, std::span<const std::byte> bytes) {
    if (batch_ != nullptr && !spool_) {
      spool_ = std::make_shared<detail::spool_file>(target_.path_of(*shards_[at.shard].old));
    }
    return {spool_ ? spool_->append(bytes) : 0, bytes.size()};
  }

  void lay_out(const std::function<void(std::string_view)>& on_tensor) {
    std::vector<std::vector<const stored_tensor*>> held(shards_.size());
    std::map<std::string_view, std::size_t> homes;
    std::map<std::string_view, const piece*> fresh;
    std::uint64_t total = 0;
    const auto add = [&](const stored_tensor& tensor, std::size_t number) {
      if (!homes.emplace(tensor.name, number).second) {
        fail_taken(number, tensor.name);
      }
      held[number].push_back(&tensor);
      total += detail::data_bytes_of(tensor);
    };
    for (const auto& [name, at] : places_) {
      for (const piece& one : at.pieces) {
        add(one.tensor, at.shard);
        fresh[one.tensor.name] = &one;
      }
      if (!at.is_replaced) {
        for (const stored_tensor* part : at.packed
                                             ? detail::parts_of(*at.packed, *shards_[at.shard].old)
                                             : std::vector{at.old}) {
          add(*part, at.shard);
        }
      }
    }
    std::vector<std::string> names;
    bool any = false;
    for (std::size_t i = 0; i < shards_.size(); ++i) {
      const shard& one = shards_[i];
      file_bytes_ += one.is_changed ? one.write_anew(held[i], fresh, spool_.get(), on_tensor)
                                    : one.write(0, one.old->bytes());
      names.push_back(detail::model_target::shard_name(*source_, *one.old).generic_string());
      any = any || one.is_changed;
    }
    spool_.reset();
    if (!any) {
      copy_index();
    } else if (batch_ != nullptr && source_->is_sharded()) {
      const std::string index =
          detail::new_index(detail::mapped_file(source_->entry()).text(), homes, names, total);
      batch_->add(target_.entry(), std::as_bytes(std::span(index)));
    }
  }

  file_batch* batch_;  ///< Null in a dry run.
  const safetensors_model* source_;
  detail::model_target target_;
  bool changes_tensors_;
  bool is_finished_ = false;
  std::uint64_t file_bytes_ = 0;
  std::vector<shard> shards_;
  std::map<std::string_view, place> places_;
  std::shared_ptr<detail::spool_file> spool_;
};

}  // namespace io
}  // namespace SECATEUR_NAMESPACE
