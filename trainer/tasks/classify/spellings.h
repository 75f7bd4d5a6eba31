#pragma once

#include <lockstep/trainer/tasks/classify/image_files.h>

namespace lockstep::trainer::classify {

/// Two classes that differ only in case, in Unicode form, in spaces or in how a number is written.
std::optional<std::pair<std::string, std::string>> similar_classes(
    const std::vector<std::string>& classes);

/// Gives each label the first spelling that is like it, in `known` or else in the images' classes.
void merge_spellings(ImageFiles& images, const std::vector<std::string>& known);

/// It also takes 3.0, which pandas writes once a column has had a gap.
std::optional<int64_t> whole_number(std::string_view text);

}  // namespace lockstep::trainer::classify
