#pragma once

#include <algorithm>
#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include <secateur/io/model_writer.hpp>

#include "pruners.hpp"

namespace native {

/// Stores each tensor of a saved model that is one of these weights as the pruner's codes for it.
/// It goes by their bytes, since a framework may save them under other names. The weights are
/// contiguous and on the host. Returns the names of those that it did not find.
inline std::vector<std::string> pack_saved(shared_pruner& self, const held_model& model,
                                           const std::filesystem::path& path) {
  return self.on(sec::location(), [&](auto& ex, const sec::pruner& p) {
    sec::cpu home{sec::cpu_options{1}};
    const sec::io::safetensors_model saved(path);
    sec::io::file_batch batch;
    sec::io::model_writer_options options;
    options.changes_tensors = true;
    sec::io::model_writer writer(batch, saved, path, options);
    std::set<std::string> packed;
    std::vector<std::string> missing;
    for (const auto& codes : sec::pruner(p).convert(ex, model.tensors)) {
      const auto own = sec::io::stored_tensor::of("", model.tensors.at(codes.first).values);
      bool is_found = false;
      for (const sec::io::stored_tensor* const one : writer.tensors()) {
        const bool is_alike = one->dtype == own.dtype && one->shape == own.shape;
        if (is_alike && !packed.contains(one->name) && std::ranges::equal(one->bytes, own.bytes)) {
          writer.pack(*packed.insert(one->name).first, codes.second.to(home));
          is_found = true;
        }
      }
      if (!is_found) {
        missing.push_back(codes.first);
      }
    }
    writer.finish();
    batch.commit();
    return missing;
  });
}

}  // namespace native
