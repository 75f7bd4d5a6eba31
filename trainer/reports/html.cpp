#include "html.h"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include <lockstep/io/file.h>
#include <lockstep/trainer/reports/metrics_log.h>

namespace lockstep::trainer {
namespace {

constexpr const char* kHead = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>lockstep report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin-top: 2rem }
figure { display: inline-block; margin: 0 1rem 1rem 0; width: min(30rem, 100%) }
svg text { font-size: 12px; fill: #566173 }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; text-align: right; border-bottom: 1px solid #e4e8ee }
th { font-weight: 600 } th:first-child, .text { text-align: left }
.matrix thead th + th { writing-mode: vertical-rl; transform: rotate(180deg); text-align: left }
.bar { height: .9rem; background: #2563b0 }
</style>
)";
constexpr std::array kColours{"#2563b0", "#d1580c", "#2c8a4b", "#8746b8"};
constexpr size_t kMostPoints = 600;
constexpr size_t kLargestMatrix = 30;

std::string escape(std::string_view text) {
  std::string safe;
  for (const char letter : text) {
    const bool special = std::string_view("<>&\"'").find(letter) != std::string_view::npos;
    safe += special ? fmt::format("&#{};", static_cast<int>(letter)) : std::string(1, letter);
  }
  return safe;
}

struct Curve {
  std::string label;
  std::vector<std::pair<double, double>> points = {};
};

// A long run is drawn by the means of neighbouring points.
Curve curve_of(const std::vector<Record>& records, const std::string& split,
               const std::string& name) {
  Curve all{split + " " + name};
  for (const Record& record : records) {
    const double value = record.find(name).value_or(NAN);
    if (record.split == split && std::isfinite(value)) all.points.emplace_back(record.step, value);
  }
  Curve thinned{all.label};
  const size_t run = (all.points.size() / kMostPoints) + 1;
  for (size_t first = 0; first + run <= all.points.size(); first += run) {
    auto& [x, y] = thinned.points.emplace_back();
    for (size_t at = first; at < first + run; ++at) {
      x += all.points[at].first / static_cast<double>(run);
      y += all.points[at].second / static_cast<double>(run);
    }
  }
  return thinned;
}

std::string chart(std::vector<Curve> curves) {
  std::erase_if(curves, [](const Curve& curve) { return curve.points.empty(); });
  if (curves.empty()) return {};
  double last = 1;
  double low = INFINITY;
  double high = -INFINITY;
  for (const Curve& curve : curves) {
    for (const auto& [x, y] : curve.points) {
      last = std::max(last, x);
      low = std::min(low, y);
      high = std::max(high, y);
    }
  }
  // Ticks at 1, 2 or 5 times a power of ten.
  const double rough = std::max({high - low, std::abs(high) / 50, 1e-30}) / 4;
  const double power = std::pow(10, std::floor(std::log10(rough)));
  const double tick = power * (rough > 5 * power ? 10 : (rough > 2 * power ? 5 : 2));
  low = std::floor(low / tick) * tick;
  const int ticks = std::max(static_cast<int>(std::ceil((high - low) / tick)), 1);
  const auto y_of = [&](double y) { return 210 - (200 * (y - low) / (ticks * tick)); };

  std::string legend;
  std::string svg;
  for (int index = 0; index <= ticks; ++index) {
    svg += fmt::format(
        R"(<path d="M60 {0:.1f}H470" stroke="#e4e8ee"/><text x="54" y="{0:.1f}" dy="4" text-anchor="end">{1:.4g}</text>)",
        y_of(low + (index * tick)), low + (index * tick));
  }
  svg += fmt::format(
      R"(<text x="60" y="230">0</text><text x="470" y="230" text-anchor="end">step {:.0f}</text>)",
      last);
  for (size_t index = 0; index < curves.size(); ++index) {
    const char* const colour = kColours.at(index);
    legend += fmt::format(R"(<span style="color:{}">■</span> {} &ensp;)", colour,
                          escape(curves[index].label));
    std::string points;
    for (const auto& [x, y] : curves[index].points) {
      points += fmt::format("{:.1f},{:.1f} ", 60 + (410 * x / last), y_of(y));
      if (curves[index].points.size() > 30) continue;
      svg += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.5" fill="{}"/>)",
                         60 + (410 * x / last), y_of(y), colour);
    }
    svg += fmt::format(R"(<polyline points="{}" fill="none" stroke="{}" stroke-width="1.5"/>)",
                       points, colour);
  }
  return fmt::format(
      "<figure><figcaption>{}</figcaption><svg viewBox=\"0 0 480 236\" "
      "role=\"img\">{}</svg></figure>\n",
      legend, svg);
}

std::string time_table(const std::vector<Record>& records) {
  const auto mean = [&](const std::string& name) {
    const Curve curve = curve_of(records, "train", name);
    double sum = 0;
    for (const auto& point : curve.points) sum += point.second;
    return sum / static_cast<double>(curve.points.size());
  };
  const double whole = mean("step_ms");
  if (!(whole > 0)) return {};
  std::string html =
      "<h2>Where a step's time went</h2><p>Means on rank 0, by the host's clock. On a GPU, "
      "work shows where the host next had to wait for it.</p><table>";
  double rest = whole;
  const auto row = [&](const char* title, double milliseconds) {
    html += fmt::format(
        R"(<tr><th>{}<td>{:.2f} ms<td>{:.0f}%<td><div class="bar" style="width:{:.1f}rem"></div>)",
        title, milliseconds, 100 * milliseconds / whole, 24 * milliseconds / whole);
    rest -= milliseconds;
  };
  row("Waiting for data", mean("data_ms"));
  row("Forward", mean("forward_ms"));
  row("Backward and reduction", mean("backward_ms"));
  row("Optimizer", mean("optimizer_ms"));
  row("Logging and checkpoints", std::max(rest, 0.0));
  return html + "</table>\n";
}

std::string confusion_matrix(const Outcomes& outcomes) {
  auto confusion = outcomes.confusion();
  const std::vector<int64_t> counts = outcomes.counts();
  std::string html =
      R"(<h2>Confusion matrix</h2><p>A row for each true class, and a column for each prediction.</p><div class="scroll"><table class="matrix"><thead><tr><th>)";
  for (const std::string& name : outcomes.classes) html += "<th>" + escape(name);
  html += "<th>accuracy</thead>";
  for (int64_t label = 0; label < std::ssize(counts); ++label) {
    const auto part = [&](int64_t predicted) {
      return static_cast<double>(confusion[{label, predicted}]) /
             static_cast<double>(std::max<int64_t>(counts[label], 1));
    };
    html += "\n<tr><th>" + escape(outcomes.classes[label]);
    for (int64_t predicted = 0; predicted < std::ssize(counts); ++predicted) {
      html += fmt::format("<td style=\"background:rgb({} / {:.2f})\">{}",
                          predicted == label ? "37 99 176" : "209 88 12",
                          0.5 * std::sqrt(part(predicted)), confusion[{label, predicted}]);
    }
    html += counts[label] > 0 ? fmt::format("<td>{:.1f}%", 100 * part(label)) : "<td>";
  }
  return html + "</table></div>\n";
}

std::string commonest_mistakes(const Outcomes& outcomes) {
  std::multimap<int64_t, std::pair<int64_t, int64_t>, std::greater<>> mistakes;
  for (const auto& [pair, count] : outcomes.confusion()) {
    if (pair.first != pair.second) mistakes.emplace(count, pair);
  }
  std::string html =
      "<h2>The commonest confusions</h2><p>The whole matrix is in confusion.csv.</p>"
      R"(<table><tr><th>class<th class="text">taken for<th>times)";
  size_t rows = 0;
  for (const auto& [count, pair] : mistakes) {
    if (++rows > kLargestMatrix) break;
    html += fmt::format("\n<tr><td class=\"text\">{}<td class=\"text\">{}<td>{}",
                        escape(outcomes.classes[pair.first]), escape(outcomes.classes[pair.second]),
                        count);
  }
  return html + "</table>\n";
}

}  // namespace

void write_report(const std::filesystem::path& folder,
                  const std::map<std::string, std::string>& settings,
                  const std::optional<Outcomes>& outcomes) {
  const std::vector<Record> records = read_metrics(folder);
  const auto curve = [&](const char* split, const char* name) {
    return curve_of(records, split, name);
  };
  std::string html = kHead + fmt::format("<h1>{}</h1>\n", escape(folder.string()));
  const auto last = std::find_if(records.rbegin(), records.rend(),
                                 [](auto& record) { return record.split == "val"; });
  if (last != records.rend()) {
    html += fmt::format("<p>Validation at step {}, over a count of {}:", last->step, last->count);
    for (const auto& [name, value] : last->values)
      html += fmt::format(" &ensp;{} <b>{:.4f}</b>", escape(name), value);
    html += "</p>\n";
  }
  html += chart({curve("train", "loss"), curve("val", "loss"), curve("val", "ema_loss")});
  html += chart({curve("val", "accuracy"), curve("val", "ema_accuracy")});
  html += chart({curve("train", "reward_margin"), curve("val", "reward_margin")});
  html += chart({curve("train", "lr")}) + chart({curve("train", "step_ms")}) + time_table(records);
  if (outcomes) {
    html += outcomes->classes.size() <= kLargestMatrix ? confusion_matrix(*outcomes)
                                                       : commonest_mistakes(*outcomes);
  }
  html += "<h2>Settings</h2><table>";
  for (const auto& [key, value] : settings)
    html += fmt::format("\n<tr><th>{}<td class=\"text\">{}", escape(key), escape(value));
  io::write_file(folder / "report.html", html + "</table>\n");
}

}  // namespace lockstep::trainer
