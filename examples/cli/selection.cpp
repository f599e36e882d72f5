#include "selection.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <filesystem>
#include <stdexcept>

namespace cli {
namespace {

bool matches(const std::string& glob, const std::string& name) {
  return glob == name || ::fnmatch(glob.c_str(), name.c_str(), 0) == 0;
}

/// As "l.weight_scale_inv" beside an FP8 "l.weight". Changing it would ruin the codes.
bool scales_codes(const safetensors_model& model, const stored_tensor& tensor) {
  const std::string module = tensor.name.substr(0, tensor.name.rfind('.') + 1);
  return tensor.name.find("scale", module.size()) != std::string::npos &&
         std::ranges::any_of(model.tensors(), [&](const stored_tensor& other) {
           return !other.floating_dtype() && other.name.starts_with(module) &&
                  other.name.find('.', module.size()) == std::string::npos;
         });
}

bool includes(const safetensors_model& model, const std::string& glob,
              const stored_tensor& tensor) {
  return is_weight(model, tensor) ? matches(glob, tensor.name)
                                  : tensor.floating_dtype() && glob == tensor.name;
}

void require_match(const std::vector<stored_tensor>& all, const std::string& flag,
                   const std::string& glob) {
  if (std::none_of(all.begin(), all.end(),
                   [&](const auto& one) { return matches(glob, one.name); })) {
    throw std::runtime_error(
        flag + " '" + glob + "' matches no tensor" +
        (all.empty() ? "" : "; a glob must match a whole name, such as '" + all.back().name + "'"));
  }
}

}  // namespace

void require_unpacked(const sec::io::safetensors_file& file, const std::string& path) {
  if (file.metadata().contains(sec::detail::packed_version_key)) {
    throw std::runtime_error(path + " is packed; run secateur unpack on it first");
  }
}

safetensors_model open_unpacked(const std::string& path) {
  safetensors_model model(path);
  for (const sec::io::safetensors_file& file : model.files()) {
    require_unpacked(file, path);
  }
  return model;
}

bool is_named_as_embedding(const std::string& name) {
  return matches_any({"*embed*.weight", "*wte.weight", "*wpe.weight"}, name);
}

bool is_weight(const safetensors_model& model, const stored_tensor& tensor) {
  return tensor.floating_dtype() && tensor.shape.size() >= 2 && !scales_codes(model, tensor);
}

sec::any_view<> view_of(stored_tensor tensor) {
  for (; tensor.shape.size() > sec::max_rank; tensor.shape.pop_back()) {
    tensor.shape[tensor.shape.size() - 2] *= tensor.shape.back();
  }
  return tensor.view();
}

const stored_tensor* sibling_bias(const safetensors_model& model, const stored_tensor& weight) {
  constexpr std::string_view ending = "weight";
  return weight.name.ends_with(ending)
             ? model.find(weight.name.substr(0, weight.name.size() - ending.size()) + "bias")
             : nullptr;
}

void require_globs_match(const std::vector<stored_tensor>& all, const rewrite_options& options) {
  for (const std::string& glob : options.exclude) {
    require_match(all, "--exclude", glob);
  }
  for (const std::string& glob : options.include) {
    require_match(all, "--include", glob);
  }
}

bool matches_any(const std::vector<std::string>& globs, const std::string& name) {
  return std::any_of(globs.begin(), globs.end(),
                     [&](const auto& glob) { return matches(glob, name); });
}

std::vector<const stored_tensor*> select_tensors(const safetensors_model& model,
                                                 const rewrite_options& options) {
  const auto& all = model.tensors();
  require_globs_match(all, options);
  for (const std::string& glob : options.include) {
    if (std::none_of(all.begin(), all.end(),
                     [&](const auto& one) { return includes(model, glob, one); })) {
      throw std::runtime_error(
          "--include '" + glob +
          "' matches no F16, BF16, F32 or F64 tensor of rank 2 or more; "
          "a vector, or the scales of quantized weights, is taken only by its full name");
    }
  }
  std::vector<const stored_tensor*> chosen;
  for (const stored_tensor& tensor : all) {
    const bool included =
        options.include.empty()
            ? is_weight(model, tensor)
            : std::any_of(options.include.begin(), options.include.end(),
                          [&](const auto& glob) { return includes(model, glob, tensor); });
    if (included && tensor.size() > 0 && !matches_any(options.exclude, tensor.name)) {
      chosen.push_back(&tensor);
    }
  }
  if (chosen.empty()) {
    throw std::runtime_error(options.exclude.empty() && options.include.empty()
                                 ? options.input +
                                       " has no F16, BF16, F32 or F64 weights of rank 2 or more"
                                 : (options.exclude.empty() ? "--include" : "--exclude") +
                                       std::string(" leaves no tensor to work on"));
  }
  return chosen;
}

void require_apart(const std::filesystem::path& input, const std::string& flag,
                   const std::string& output) {
  if (std::error_code missing; std::filesystem::equivalent(input, output, missing)) {
    throw usage_error(flag + " " + output + " would replace an input");
  }
}

void require_apart(const safetensors_model& model, const std::string& flag,
                   const std::string& path) {
  require_apart(model.entry(), flag, path);
  for (const auto& file : model.files()) {
    require_apart(file.path(), flag, path);
  }
}

void require_apart(const safetensors_model& model, const safetensors_model* gradients,
                   const pruning_files& options) {
  require_apart(model, "--masks", options.masks);
  if (gradients != nullptr) {
    require_apart(*gradients, "--masks", options.masks);
    require_apart(*gradients, "OUT", options.output);
  }
  if (std::filesystem::path(options.masks).filename() == "model.safetensors") {
    throw usage_error("--masks " + options.masks + ": loaders would take it for the model");
  }
}

}  // namespace cli
