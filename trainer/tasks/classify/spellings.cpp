#include "spellings.h"

#include <utf8proc.h>

#include <charconv>

namespace lockstep::trainer::classify {
namespace {

// It is the same for all spellings of a name. One that is no UTF-8 keeps its case.
std::string plain_spelling(const std::string& name) {
  const std::unique_ptr<utf8proc_uint8_t, decltype(&std::free)> folded(
      utf8proc_NFKC_Casefold(reinterpret_cast<const utf8proc_uint8_t*>(name.c_str())), std::free);
  std::string plain = folded ? reinterpret_cast<const char*>(folded.get()) : name;
  plain.erase(plain.find_last_not_of(' ') + 1).erase(0, plain.find_first_not_of(' '));
  std::ranges::replace(plain, ' ', '_');
  const auto number = whole_number(plain);
  return number ? std::to_string(*number) : plain;
}

}  // namespace

std::optional<std::pair<std::string, std::string>> similar_classes(
    const std::vector<std::string>& classes) {
  std::map<std::string, std::string> first;
  for (const std::string& name : classes) {
    const auto [known, is_new] = first.emplace(plain_spelling(name), name);
    if (!is_new) return std::pair(known->second, name);
  }
  return {};
}

void merge_spellings(ImageFiles& images, const std::vector<std::string>& known) {
  std::map<std::string, std::string> first;
  for (const std::string& name : known) first.emplace(plain_spelling(name), name);
  std::map<std::string, std::string> merged;
  std::set<std::string> listed;
  for (const std::string& name : std::exchange(images.classes, {})) {
    const std::string& spelling = first.emplace(plain_spelling(name), name).first->second;
    merged[name] = spelling;
    if (listed.insert(spelling).second) images.classes.push_back(spelling);
  }
  for (ImageFile& file : images.files) file.label = merged[file.label];
}

std::optional<int64_t> whole_number(std::string_view text) {
  if (text.ends_with(".0")) text.remove_suffix(2);
  int64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return {};
  return number;
}

}  // namespace lockstep::trainer::classify
