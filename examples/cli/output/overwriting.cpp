#include "output/overwriting.hpp"

#include <algorithm>
#include <set>
#include <stdexcept>

#include <secateur/io/detail/safetensors/sealed_file.hpp>
#include <secateur/model/describe/tensor_name.hpp>

#include "output/lineage.hpp"

namespace cli {
namespace {

namespace fs = std::filesystem;
using sec::detail::in_quotes;
using sec::detail::is_same_file;
using sec::detail::mapped_file;
using sec::detail::model_file_name;
using sec::io::safetensors_file;
using sec::io::safetensors_model;
using sec::io::stored_tensor;

[[noreturn]] void refuse_to_replace(const fs::path& path, const std::string& cause) {
  throw std::runtime_error("cannot write " + path.string() + ": " + cause +
                           "; choose another name, or give --force to replace it");
}

/// Whether there is anything to lose. The batch refuses what is no regular file.
bool has_content(const fs::path& path) {
  std::error_code missing;
  return fs::is_regular_file(path, missing) && fs::file_size(path, missing) > 0;
}

bool have_same_bytes(const fs::path& a, const fs::path& b) {
  const auto first = mapped_file::try_open(a);
  const auto second = mapped_file::try_open(b);
  return first && second && first->text() == second->text();
}

safetensors_file open_replaced(const fs::path& path) {
  sec::result<safetensors_file> old = safetensors_file::try_open(path);
  if (!old) {
    refuse_to_replace(path, "it is there already, and does not open as a safetensors file");
  }
  return std::move(old).value();
}

/// PyTorch has two names for each part of a weight-normed layer, and loads one into the other.
std::string respelled(const std::string& name) {
  if (name.ends_with("_g") || name.ends_with("_v")) {
    const std::string_view weight(name.data(), name.size() - 2);
    return sec::detail::concat(sec::detail::prefix_of(weight), "parametrizations.",
                               sec::detail::last_part(weight), ".original",
                               name.back() == 'g' ? "0" : "1");
  }
  const std::string weight = sec::detail::parametrized_name(name);
  return weight.empty() ? name : weight + (name.back() == '0' ? "_g" : "_v");
}

void require_same_tensors(const safetensors_file& source, const fs::path& path, lineage& values) {
  if (!has_content(path) || is_same_file(source.path(), path)) {
    return;
  }
  const auto ours = plain_tensors(source);
  const safetensors_file old = open_replaced(path);
  const auto theirs = plain_tensors(old);
  const std::string other = "it holds other tensors than " + source.path().string();
  for (const auto& [name, tensor] : theirs) {
    const auto own = ours.find(ours.contains(name) ? name : respelled(name));
    if (own == ours.end()) {
      refuse_to_replace(path, other + ", such as " + in_quotes(name));
    }
    const stored_tensor& mine = own->second;
    if (mine.shape != tensor.shape ||
        (mine.dtype != tensor.dtype && !mine.dtype.empty() && !tensor.dtype.empty())) {
      refuse_to_replace(path, other + ", such as " + in_quotes(name) + " as " + tensor.dtype +
                                  (tensor.dtype.empty() ? "" : " ") + tensor.shape_text());
    }
  }
  values.compare(source, old);
}

void require_same_run(const lineage& values, const fs::path& path) {
  if (const std::string name = values.stranger(); !name.empty()) {
    refuse_to_replace(path, "it holds other tensors under the input's names: its " +
                                in_quotes(name) + " was not made from the input's");
  }
}

/// The files inside its folder that an index names. Nothing if it is no index.
std::optional<std::set<fs::path>> shards_of(const fs::path& index) {
  std::set<std::string> names;
  try {
    sec::detail::read_index(index.string(), mapped_file(index).text(),
                            [&](const std::string& /*tensor*/, const std::string& name) {
                              if (names.size() < sec::io::max_shards) {
                                names.insert(name);
                              }
                            });
  } catch (const sec::error&) {
    return {};
  }
  std::set<fs::path> shards;
  for (const std::string& name : names) {
    const fs::path shard = fs::path(name).lexically_normal();
    if (sec::detail::is_plain_relative(shard) && name.find('\0') == std::string::npos) {
      shards.insert(shard);
    }
  }
  return shards;
}

/// A single file must neither hide a sharded model beside it, nor break the one that it is part of.
void require_no_index_beside(const safetensors_model& model,
                             const sec::detail::model_target& target, bool renames) {
  const fs::path& out = target.entry();
  const auto own = model_file_name::of(out.filename().string());
  const bool exists = has_content(out);
  if (exists && !renames &&
      std::ranges::equal(model.tensors(), open_replaced(out).tensors(), {}, &stored_tensor::name,
                         &stored_tensor::name)) {
    return;
  }
  std::error_code missing;
  for (const std::string& name : sec::detail::names_in(target.folder(), missing)) {
    const auto other = model_file_name::of(name);
    const auto shards = other && other->is_index ? shards_of(target.folder() / name) : std::nullopt;
    if (!shards) {
      continue;
    }
    if (exists && shards->contains(out.filename())) {
      refuse_to_replace(out, "it is a shard of " + name +
                                 ", which would no longer fit it, so name the folder or the index "
                                 "as IN and OUT");
    }
    if (!exists && !shards->contains(out.filename()) && own && !own->is_shard &&
        own->is_same_model(*other)) {
      throw std::runtime_error("cannot write " + out.string() +
                               ": loaders would read it in place of the model of " + name +
                               "; choose another name, or give --force");
    }
  }
}

/// The files of an earlier model of the same name that the new one does not replace, with an index
/// before its shards.
std::vector<fs::path> stale_files(const safetensors_model& model,
                                  const sec::detail::model_target& target) {
  const fs::path entry = target.entry().filename();
  std::set<fs::path> settled{entry};
  for (const safetensors_file& file : model.files()) {
    settled.insert(sec::detail::model_target::shard_name(model, file));
  }
  std::vector<fs::path> indexes;
  std::set<fs::path> others;
  if (model.is_sharded()) {
    indexes.push_back(entry);
  }
  const auto own = model_file_name::of(entry.string());
  std::error_code missing;
  for (const std::string& name : sec::detail::names_in(target.folder(), missing)) {
    const auto other = model_file_name::of(name);
    if (own && !own->is_shard && other && own->is_same_model(*other)) {
      if (other->is_index) {
        indexes.emplace_back(name);
      } else {
        others.insert(name);
      }
    }
  }
  std::vector<fs::path> stale = indexes;
  for (const fs::path& index : indexes) {
    for (const fs::path& shard :
         shards_of(target.folder() / index).value_or(std::set<fs::path>())) {
      if (shard.extension() == ".safetensors") {
        others.insert(shard);
      }
    }
  }
  stale.insert(stale.end(), others.begin(), others.end());
  std::erase_if(stale, [&](const fs::path& one) {
    return settled.contains(one) || !fs::is_regular_file(target.folder() / one, missing);
  });
  return stale;
}

void require_own_side_files(const safetensors_model& model, const sec::detail::model_target& target,
                            std::vector<fs::path> names) {
  const bool holds_this_model = has_content(target.entry());
  names.insert(names.end(), target.sides().copied.begin(), target.sides().copied.end());
  for (const fs::path& name : names) {
    const fs::path from = model.entry().parent_path() / name;
    const fs::path to = target.folder() / name;
    const bool has_weights = sec::detail::is_named_as_weights(name);
    if (!has_content(to) || (holds_this_model && (!has_weights || name.extension() == ".json"))) {
      continue;
    }
    if (const auto weights = safetensors_file::try_open(from); has_weights && weights) {
      lineage values;
      require_same_tensors(weights.value(), to, values);
      if (!holds_this_model) {
        require_same_run(values, to);
      }
    } else if (!have_same_bytes(from, to)) {
      refuse_to_replace(to, "it is there already, and differs from " + from.string());
    }
  }
}

bool holds_only_masks(const safetensors_file& file) {
  return file.metadata().contains(sec::detail::version_key) &&
         !file.metadata().contains("secateur.pruner") &&
         std::ranges::all_of(file.tensors(), [](const stored_tensor& one) {
           return one.name.starts_with(sec::detail::mask_prefix);
         });
}

}  // namespace

void require_no_checkpoint(const safetensors_model& model) {
  for (const safetensors_file& file : model.files()) {
    // One that is packed already needs unpack to become a checkpoint again.
    if (file.metadata().contains(sec::detail::version_key) &&
        !file.metadata().contains(sec::detail::packed_version_key)) {
      throw std::runtime_error(
          file.path().string() + " is a secateur checkpoint" +
          (holds_only_masks(file) ? " of masks alone, and no model; a mask file goes after --masks"
                                  : ", and no model; save the model's own tensors as safetensors, "
                                    "or give the checkpoint to apply --masks"));
    }
  }
}

std::vector<fs::path> require_replaceable(const safetensors_model& model,
                                          const sec::detail::model_target& target,
                                          const rewrite_options& options, bool renames,
                                          const std::vector<fs::path>& written) {
  target.require_same_kind();
  const bool is_one_file = !model.is_folder() && !model.is_sharded();
  if (!is_one_file && target.is_in_source_folder()) {
    return {};
  }
  sec::detail::raise_if(sec::detail::settle_folder(
      target.folder(), is_one_file ? target.entry().filename().string() : ""));
  if (!options.force) {
    lineage values;
    for (const safetensors_file& file : model.files()) {
      require_same_tensors(file, target.path_of(file), values);
    }
    require_same_run(values, options.output);
    if (model.is_sharded() && has_content(target.entry()) && !shards_of(target.entry())) {
      refuse_to_replace(target.entry(), "it is there already, and is no shard index");
    }
  }
  if (is_one_file) {
    if (!options.force) {
      require_no_index_beside(model, target, renames);
    }
    return {};
  }
  std::vector<fs::path> stale = stale_files(model, target);
  if (!options.force) {
    if (!stale.empty()) {
      throw std::runtime_error("cannot write " + options.output + ": " +
                               (model.is_folder() ? "it" : "its folder") +
                               " holds another model's " + stale[0].string() +
                               ", which would be left among the new files; choose another folder, "
                               "or give --force to remove that model");
    }
    require_own_side_files(model, target, written);
  }
  const sec::detail::model_bounds inside(target.entry());
  std::set<fs::path> inputs;
  for (std::size_t i = 0; !stale.empty() && i < model.files().size(); ++i) {
    inputs.insert(fs::canonical(model.files()[i].path()));
  }
  for (fs::path& one : stale) {
    inside.require_writable(one);
    one = target.folder() / one;
    if (inputs.contains(sec::detail::directory_entry_of(one))) {
      throw std::runtime_error("cannot write " + options.output + ": " + one.string() +
                               " is in the way, but the input needs it");
    }
  }
  return stale;
}

void require_replaceable(const safetensors_model& model, const sec::detail::model_target& target,
                         const pruning_files& options) {
  if (!options.gradients.empty()) {
    const safetensors_model gradients(options.gradients);
    std::set<fs::path> inputs;
    for (const safetensors_file& file : gradients.files()) {
      inputs.insert({sec::detail::directory_entry_of(file.path()), fs::canonical(file.path())});
    }
    for (const safetensors_file& file : model.files()) {
      if (inputs.contains(sec::detail::directory_entry_of(target.path_of(file)))) {
        throw usage_error("OUT " + options.output + " would replace an input");
      }
    }
  }
  if (options.masks.empty() || options.force) {
    return;
  }
  const fs::path path = options.masks;
  sec::detail::raise_if(sec::detail::settle_folder(path.parent_path(), path.filename().string()));
  if (!has_content(path)) {
    return;
  }
  const safetensors_file old = open_replaced(path);
  if (!holds_only_masks(old)) {
    refuse_to_replace(path,
                      "it holds a model or a checkpoint, and --masks would put masks alone there");
  }
  for (const stored_tensor& mask : old.tensors()) {
    const std::string name = mask.name.substr(std::string_view(sec::detail::mask_prefix).size());
    if (model.find(name) == nullptr) {
      refuse_to_replace(
          path, "it holds the masks of other tensors than the input's, such as " + in_quotes(name));
    }
  }
}

void require_replaceable(const inspect_options& options) {
  // An input is refused as such, even with --force.
  if (options.force || options.plot.empty() || is_same_file(options.plot, options.input)) {
    return;
  }
  if (has_content(options.plot)) {
    const mapped_file old(options.plot);
    const std::string_view start = old.text().substr(0, 4096);
    if (!start.starts_with('<') || start.find("<svg") == std::string_view::npos) {
      refuse_to_replace(options.plot, "it is there already, and is no SVG picture");
    }
  } else if (model_file_name::of(fs::path(options.plot).filename().string())) {
    throw usage_error("--plot " + options.plot + ": loaders would take it for a model");
  }
}

}  // namespace cli
