#include "output/rewrite.hpp"

#include <map>
#include <utility>

#include <secateur/io/overwriting.hpp>

namespace cli {

rewrite::rewrite(const model_source& model, const rewrite_options& options,
                 const pruning_files* pruning, sec::io::model_writer_options writing)
    : model_(model),
      bar_(data_bytes(model)),
      writing_{writing.changes_tensors || options.packed, options.dry_run,
               std::move(writing.own_files)},
      writer_(checked_writer(options, pruning)) {
  const std::vector<std::string> later = std::exchange(notes_, {});
  note_files_left();
  notes_.insert(notes_.end(), later.begin(), later.end());
}

sec::io::model_writer rewrite::checked_writer(const rewrite_options& options,
                                              const pruning_files* pruning) {
  require_no_checkpoint(model_);
  try {
    const std::vector<std::filesystem::path> stale = sec::io::make_way(
        batch_, model_.safetensors(), options.output, writing_, {options.force, "--force"});
    if (pruning != nullptr) {
      require_replaceable(model_, *pruning);
    }
    if (!stale.empty()) {
      note((options.dry_run ? "a real run would remove " : "removed ") +
           counted(std::ssize(stale), "file") + " of an earlier model, such as " +
           stale[0].string());
    }
  } catch (const std::runtime_error& refusal) {
    if (!options.dry_run) {
      throw;
    }
    const auto* const own = dynamic_cast<const sec::error*>(&refusal);
    note("a real run would stop: " + std::string(own != nullptr ? own->cause() : refusal.what()));
  }
  return {batch_, model_.safetensors(), options.output, writing_};
}

void rewrite::note_files_left() {
  for (const std::filesystem::path& file : writer_.other_weights()) {
    note(file.string() +
         " may hold the old weights in another format; it was neither copied nor changed");
  }
  std::map<std::filesystem::path, std::string> by_folder;
  for (const std::filesystem::path& file : writer_.weights_in_subfolders()) {
    std::string& names = by_folder[file.parent_path()];
    names += (names.empty() ? "" : ", ") + file.string();
  }
  for (const auto& [folder, names] : by_folder) {
    note("the weights in " + folder.string() + " are another model's, and were " +
         (writer_.is_in_place() ? "left" : "copied") + " unchanged (" + names +
         "); to change them, run the command on that folder");
  }
  for (const std::filesystem::path& link : writer_.skipped_links()) {
    note(link.string() +
         " is a link to a folder, to nothing or out of the model's folder, and was not copied");
  }
}

}  // namespace cli
