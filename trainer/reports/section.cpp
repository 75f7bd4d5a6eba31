#include "section.h"

#include <lockstep/data/images.h>
#include <lockstep/io/file.h>
#include <lockstep/trainer/reports/escape.h>

namespace lockstep::trainer {
namespace {

constexpr int64_t kLongestSide = 192;

std::string base64(std::string_view bytes) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string text;
  for (size_t at = 0; at < bytes.size(); at += 3) {
    const std::string_view three = bytes.substr(at, 3);
    uint32_t bits = 0;
    for (size_t byte = 0; byte < three.size(); ++byte)
      bits |= static_cast<uint8_t>(three[byte]) << (16 - (8 * byte));
    for (size_t digit = 0; digit < 4; ++digit)
      text += digit <= three.size() ? kDigits[(bits >> (18 - (6 * digit))) & 63] : '=';
  }
  return text;
}

at::Tensor thumbnail(const at::Tensor& image) {
  at::Tensor pixels = image.detach().to(at::kCPU, at::kFloat);
  const int64_t longest = pixels.dim() == 3 ? std::max(pixels.size(1), pixels.size(2)) : 0;
  if (longest <= kLongestSide) return pixels;
  const auto scaled = [&](int64_t dim) {
    return std::max<int64_t>(pixels.size(dim) * kLongestSide / longest, 1);
  };
  return at::adaptive_avg_pool2d(pixels, {scaled(1), scaled(2)});
}

}  // namespace

Section::Section(const Task& task) {
  for (const auto& metric : task.metrics) metric->report(*this);
}

void Section::heading(const std::string& text) { html_ += "<h3>" + escape(text) + "</h3>\n"; }
void Section::paragraph(const std::string& text) { html_ += "<p>" + escape(text) + "</p>\n"; }

void Section::table(const std::vector<std::vector<std::string>>& rows) {
  html_ += R"(<div class="scroll"><table>)";
  for (const auto& row : rows) {
    html_ += "\n<tr>";
    for (const std::string& cell : row)
      html_ += (&row == rows.data() || &cell == row.data() ? "<th>" : "<td>") + escape(cell);
  }
  html_ += "</table></div>\n";
}

void Section::confusion_matrix(const std::vector<std::string>& classes, const at::Tensor& counts) {
  const int64_t size = std::ssize(classes);
  const at::Tensor matrix = counts.to(at::kCPU, at::kLong).reshape({size, size}).contiguous();
  html_ += R"(<div class="scroll"><table class="matrix"><thead><tr><th>)";
  for (const std::string& name : classes) html_ += "<th>" + escape(name);
  html_ += "<th>accuracy</thead>";
  for (int64_t label = 0; label < size; ++label) {
    const int64_t* const row = matrix.data_ptr<int64_t>() + (label * size);
    const auto all = static_cast<double>(std::accumulate(row, row + size, int64_t{0}));
    const auto part = [&](int64_t predicted) {
      return static_cast<double>(row[predicted]) / std::max(all, 1.0);
    };
    html_ += "\n<tr><th>" + escape(classes[label]);
    for (int64_t predicted = 0; predicted < size; ++predicted) {
      html_ += fmt::format("<td style=\"background:rgb({} / {:.2f})\">{}",
                           predicted == label ? "37 99 176" : "209 88 12",
                           0.5 * std::sqrt(part(predicted)), row[predicted]);
    }
    html_ += all > 0 ? fmt::format("<td>{:.1f}%", 100 * part(label)) : "<td>";
  }
  html_ += "</table></div>\n";
}

void Section::pictures(const std::vector<Picture>& pictures) {
  html_ += "<div>";
  for (const auto& [image, caption] : pictures) {
    html_ += fmt::format(
        "\n<figure class=\"picture\"><img alt=\"\" "
        "src=\"data:image/png;base64,{}\"><figcaption>{}</figcaption></figure>",
        base64(data::encode_png(thumbnail(image))), escape(caption));
  }
  html_ += "</div>\n";
}

void Section::write_files(const std::filesystem::path& folder) const {
  for (const auto& [name, bytes] : files_) io::write_file(folder / name, bytes);
}

}  // namespace lockstep::trainer
