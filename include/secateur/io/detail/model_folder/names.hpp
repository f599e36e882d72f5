#pragma once

#include <algorithm>
#include <filesystem>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <tuple>
#include <vector>

#include "secateur/io/detail/files/mapped_file.hpp"

// What the names of the files in a model folder say, as transformers and diffusers write them.

namespace SECATEUR_NAMESPACE::detail {

inline constexpr const char* model_config_name = "config.json";

inline bool is_index_name(const std::filesystem::path& path) { return path.extension() == ".json"; }

/// The names that loaders look for in a folder, in the order in which they do.
inline constexpr const char* usual_model_names[] = {"model.safetensors",
                                                    "model.safetensors.index.json"};

/// "model.fp16.safetensors", "model.fp16-00001-of-00002.safetensors" and
/// "model.safetensors.index.fp16.json" all have the stem "model" and the variant ".fp16".
struct model_file_name {
  std::string stem;
  std::string variant;
  bool is_index = false;
  bool is_shard = false;

  /// Nothing if it is the name of neither a safetensors file nor an index of them.
  static std::optional<model_file_name> of(std::string name) {
    const auto cut = [&](std::size_t at, std::size_t count) {
      return at != std::string::npos && (name.erase(at, count), true);
    };
    const auto cut_word = [&](const std::string& word) {
      return cut((name + ".").rfind(word + "."), word.size());
    };
    model_file_name result;
    result.is_index = name.ends_with(".json");
    if (name.starts_with('.') || !(result.is_index || name.ends_with(".safetensors")) ||
        !cut_word(".safetensors") ||
        (result.is_index && !(cut_word(".json") && cut_word(".index")))) {
      return {};
    }
    if (const std::size_t of = name.rfind("-of-"); of != std::string::npos && of > 0) {
      constexpr const char* digits = "0123456789";
      const std::size_t first = name.find_last_not_of(digits, of - 1);
      const std::size_t end = std::min(name.find_first_not_of(digits, of + 4), name.size());
      result.is_shard = first < of - 1 && end > of + 4 && cut(first, end - first);
    }
    const std::size_t dot = std::min(name.find('.'), name.size());
    result.stem = name.substr(0, dot);
    result.variant = name.substr(dot);
    return result;
  }

  [[nodiscard]] bool is_same_model(const model_file_name& other) const {
    return stem == other.stem && variant == other.variant;
  }
};

/// Whether a file has one of these endings, or is the index of files that do.
inline bool is_or_indexes(const std::filesystem::path& path,
                          std::initializer_list<std::string_view> endings) {
  const std::string name = path.filename().string();
  const bool is_index = name.ends_with(".json") && name.find(".index.") != std::string::npos;
  return std::any_of(endings.begin(), endings.end(), [&](std::string_view ending) {
    return is_index ? name.find(concat(ending, ".")) != std::string::npos : name.ends_with(ending);
  });
}

/// Whether a file is named as the weights of a training framework, or as their index.
inline bool is_named_as_weights(const std::filesystem::path& path) {
  return is_or_indexes(
      path, {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".npz", ".ot"});
}

/// Likewise as a model that was exported for an engine.
inline bool is_named_as_export(const std::filesystem::path& path) {
  return is_or_indexes(path, {".onnx", ".onnx_data", ".gguf", ".tflite"});
}

/// In order, without hidden ones. `code` says if the folder could not be read.
inline std::vector<std::string> names_in(const std::filesystem::path& folder,
                                         std::error_code& code) {
  std::vector<std::string> names;
  for (std::filesystem::directory_iterator entry(folder, code), end; !code && entry != end;
       entry.increment(code)) {
    if (std::string name = entry->path().filename().string(); !name.starts_with('.')) {
      names.push_back(std::move(name));
    }
  }
  std::sort(names.begin(), names.end());
  return names;
}

[[noreturn]] inline void fail_without_model(const std::filesystem::path& folder,
                                            const std::vector<std::string>& names) {
  std::string parts;
  int count = 0;
  for (const std::string& name : names) {
    if (name.ends_with(".bin") && name != "training_args.bin") {
      fail(folder.string(), " holds no safetensors file; ", name, " must be converted first");
    }
    std::error_code no_folder;
    const std::vector<std::string> inner = names_in(folder / name, no_folder);
    const auto is_model = [](const std::string& one) {
      return model_file_name::of(one).has_value();
    };
    if (std::any_of(inner.begin(), inner.end(), is_model) && ++count <= 16) {
      parts += concat(count > 1 ? ", " : "", name);
    }
  }
  fail(folder.string(), " holds no safetensors file",
       count > 0 ? concat(" of its own; name one of the folders in it that do: ", parts) : "",
       count > 16 ? ", ..." : "");
}

/// The file or index that stands for the model in a folder. Of several variants it is the plain
/// one, as for loaders.
inline std::filesystem::path model_in_folder(const std::filesystem::path& folder) {
  std::error_code code;
  const std::vector<std::string> names = names_in(folder, code);
  if (code) {
    fail_on_file("read", folder, code.value());
  }
  for (const char* usual : usual_model_names) {
    if (std::binary_search(names.begin(), names.end(), usual)) {
      return folder / usual;
    }
  }
  struct candidate {
    std::string name;
    model_file_name parts;
  };
  std::vector<candidate> found;
  for (const std::string& name : names) {
    if (const std::optional<model_file_name> parts = model_file_name::of(name)) {
      found.push_back({name, *parts});
    }
  }
  const auto prefer = [&](const auto& test) {
    if (std::any_of(found.begin(), found.end(), test)) {
      std::erase_if(found, [&](const candidate& one) { return !test(one); });
    }
  };
  prefer([](const candidate& one) { return one.name.ends_with(".safetensors.index.json"); });
  if (const auto index = std::find_if(found.begin(), found.end(),
                                      [](const candidate& one) { return one.parts.is_index; });
      index != found.end()) {
    prefer([stem = index->parts.stem](const candidate& one) {
      return one.parts.is_index || (one.parts.stem == stem && !one.parts.is_shard);
    });
  }
  prefer([](const candidate& one) {
    return one.parts.stem == "model" || one.parts.stem == "diffusion_pytorch_model";
  });
  if (std::all_of(found.begin(), found.end(), [&](const candidate& one) {
        return one.parts.stem == found[0].parts.stem && !one.parts.is_shard;
      })) {
    prefer([](const candidate& one) { return one.parts.variant.empty(); });
  }
  if (found.empty()) {
    fail_without_model(folder, names);
  }
  if (found.size() > 1) {
    fail(folder.string(), " holds both ", found[0].name, " and ", found[1].name,
         found[0].parts.is_index || found[1].parts.is_index ? "" : " and no index that joins them",
         "; name the file that you mean");
  }
  return folder / found[0].name;
}

}  // namespace SECATEUR_NAMESPACE::detail
