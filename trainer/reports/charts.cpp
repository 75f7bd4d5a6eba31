#include "charts.h"

#include <algorithm>
#include <array>
#include <cmath>

#include <lockstep/trainer/reports/escape.h>

namespace lockstep::trainer {
namespace {

constexpr std::array kColours{"#2563b0", "#d1580c", "#2c8a4b"};
constexpr size_t kMostPoints = 600;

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

std::string chart(std::vector<Curve> curves, int64_t best_step) {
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
  if (best_step > 0 && static_cast<double>(best_step) <= last) {
    svg += fmt::format(
        R"(<path d="M{0:.1f} 10V210" stroke="#566173" stroke-dasharray="3"/><text x="{0:.1f}" y="22" dx="-4" text-anchor="end">best</text>)",
        60 + (410 * static_cast<double>(best_step) / last));
  }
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
  std::string html = "<h2>Where a step's time went</h2><p>These are means on rank 0.</p><table>";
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

// In the order in which they first appear, those of validation first.
std::vector<std::string> charted_names(const std::vector<Record>& records, const Summary& summary) {
  std::vector<std::string> names;
  for (const char* split : {"val", "train"}) {
    for (const Record& record : records) {
      if (record.split != split) continue;
      for (const auto& [name, value] : record.values) {
        const bool is_phase = name.ends_with("_ms") && name != "step_ms";
        if (is_phase || name.starts_with("ema_") || summary.unreported.contains(name)) continue;
        if (std::ranges::count(names, name) == 0) names.push_back(name);
      }
    }
  }
  return names;
}

}  // namespace

std::string training_charts(const std::vector<Record>& records, const Summary& summary) {
  std::string html;
  for (const std::string& name : charted_names(records, summary)) {
    const Curve train = curve_of(records, "train", name);
    const Curve val = curve_of(records, "val", name);
    const auto is_as_first = [&](const auto& point) {
      return point.second == train.points[0].second;
    };
    if (name == "lr" && std::ranges::all_of(train.points, is_as_first)) continue;
    html += chart({train, val, curve_of(records, "val", "ema_" + name)},
                  val.points.empty() ? 0 : summary.best_step);
  }
  return html + time_table(records);
}

}  // namespace lockstep::trainer
