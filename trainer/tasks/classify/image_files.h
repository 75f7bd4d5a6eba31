#pragma once

#include <lockstep/trainer/context.h>
#include <lockstep/trainer/tasks/classify/datasets.h>

namespace lockstep::trainer::classify {

/// The config's keys for a table of labels.
struct TableKeys {
  void declare(Keys& keys);

  std::filesystem::path root;
  std::optional<std::string> file_column;
  std::optional<std::string> label_column;
  bool keeps_repeats = false;
};

/// The images of a folder of classes, of a table, or one image alone. Without `needs_labels`,
/// images may be in no class. What it cannot use counts against `data.skip_unreadable`.
ImageFiles find_images(Context& context, const std::filesystem::path& source, const TableKeys& keys,
                       bool needs_labels);

/// The part of that for a CSV file.
ImageFiles read_label_table(Context& context, const std::filesystem::path& table,
                            const TableKeys& keys, bool needs_labels);

/// Moves about that part of each class to a list of its own.
ImageFiles hold_out(Context& context, ImageFiles& images, double fraction);

}  // namespace lockstep::trainer::classify
