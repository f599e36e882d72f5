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

bool is_weight(const safetensors_model& model, const stored_tensor& tensor) {
  return tensor.floating_dtype() && tensor.shape.size() >= 2 && !scales_codes(model, tensor);
}

bool includes(const safetensors_model& model, const std::string& glob,
              const stored_tensor& tensor) {
  return is_weight(model, tensor) ? matches(glob, tensor.name)
                                  : tensor.floating_dtype() && glob == tensor.name;
}

void require_match(const safetensors_model& model, const std::string& flag,
                   const std::string& glob) {
  const auto& all = model.tensors();
  if (std::none_of(all.begin(), all.end(),
                   [&](const auto& one) { return matches(glob, one.name); })) {
    throw std::runtime_error(
        flag + " '" + glob + "' matches no tensor" +
        (all.empty() ? "" : "; a glob must match a whole name, such as '" + all.back().name + "'"));
  }
}

}  // namespace

bool matches_any(const std::vector<std::string>& globs, const std::string& name) {
  return std::any_of(globs.begin(), globs.end(),
                     [&](const auto& glob) { return matches(glob, name); });
}

std::vector<const stored_tensor*> select_tensors(const safetensors_model& model,
                                                 const rewrite_options& options) {
  const auto& all = model.tensors();
  for (const std::string& glob : options.exclude) {
    require_match(model, "--exclude", glob);
  }
  for (const std::string& glob : options.include) {
    require_match(model, "--include", glob);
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

void require_not_part_of(const safetensors_model& model, const std::string& flag,
                         const std::string& path) {
  const auto is_target = [&](const std::filesystem::path& file) {
    std::error_code missing;
    return std::filesystem::equivalent(file, path, missing);
  };
  if (is_target(model.entry()) ||
      std::any_of(model.files().begin(), model.files().end(),
                  [&](const auto& file) { return is_target(file.path()); })) {
    throw usage_error(flag + " " + path + " would replace an input");
  }
}

}  // namespace cli
