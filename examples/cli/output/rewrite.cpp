#include "output/rewrite.hpp"

#include <map>

#include "output/overwriting.hpp"

namespace cli {

void rewrite::begin(const rewrite_options& options, const pruning_files* pruning, change kind,
                    const std::vector<std::filesystem::path>& written) {
  require_no_checkpoint(model_);
  const bool renames = kind == change::tensors || options.packed;
  const sec::detail::model_target target(model_, options.output, written);
  note_files_left(target);
  try {
    const std::vector<std::filesystem::path> stale =
        require_replaceable(model_, target, options, renames, written);
    if (pruning != nullptr) {
      require_replaceable(model_, target, *pruning);
    }
    if (!stale.empty()) {
      note((options.dry_run ? "a real run would remove " : "removed ") +
           counted(std::ssize(stale), "file") + " of an earlier model, such as " +
           stale[0].string());
    }
    if (!stale.empty() && !options.dry_run) {
      batch_.keep_together(target.folder());
      for (const std::filesystem::path& path : stale) {
        batch_.remove(path);
      }
    }
  } catch (const std::runtime_error& refusal) {
    if (!options.dry_run) {
      throw;
    }
    const auto* const own = dynamic_cast<const sec::error*>(&refusal);
    note("a real run would stop: " + std::string(own != nullptr ? own->cause() : refusal.what()));
  }
  if (renames) {
    editor_.emplace(options.dry_run ? nullptr : &batch_, model_, options.output, written);
  } else if (!options.dry_run) {
    writer_.emplace(batch_, model_, options.output);
  }
}

void rewrite::note_files_left(const sec::detail::model_target& target) {
  const sec::detail::side_files& sides = target.sides();
  for (const std::filesystem::path& file : sides.other_weights) {
    note(file.string() +
         " may hold the old weights in another format; it was neither copied nor changed");
  }
  std::map<std::filesystem::path, std::string> by_folder;
  for (const std::filesystem::path& file : sides.weights_in_subfolders) {
    std::string& names = by_folder[file.parent_path()];
    names += (names.empty() ? "" : ", ") + file.string();
  }
  for (const auto& [folder, names] : by_folder) {
    note("the weights in " + folder.string() + " are another model's, and were " +
         (target.is_in_source_folder() ? "left" : "copied") + " unchanged (" + names +
         "); to change them, run the command on that folder");
  }
  for (const std::filesystem::path& link : sides.skipped_links) {
    note(link.string() +
         " is a link to a folder, to nothing or out of the model's folder, and was not copied");
  }
}

}  // namespace cli
