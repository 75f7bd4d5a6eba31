// Decides how a set's masks are read, from all that occurs in them.
#include <ranges>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/trainer/tasks/segment/mask_values.h>

namespace lockstep::trainer::segment {

class MaskValues::Decision {
 public:
  Decision(MaskValues& values, Context& context, const MaskSurvey& survey,
           const std::function<std::string(int64_t)>& name_of)
      : values_(values), context_(context), survey_(survey), name_of_(name_of) {}

  void make() {
    if (!values_.source_name_) choose_source();
    check_missing_data();
    values_.num_classes_ == 1 ? check_foreground() : settle_white();
    const std::set<int16_t> found = classes_found();
    if (context_.trains() && survey_.too_varied.count == 0 && survey_.unreadable.count == 0 &&
        without_meaning().count == 0 && found.upper_bound(0) == found.end()) {
      doubt("data.mask_values", all(),
            "no mask has a class other than 0, so there is nothing to learn. List the stored "
            "value of each class here, and check data.masks.");
    }
  }

  MaskSurvey::Masks without_meaning() const {
    return with([&](const MaskPixel& pixel) { return !label(pixel); });
  }

 private:
  using Masks = MaskSurvey::Masks;

  // A mask counts once for each kind of pixel that fits.
  Masks with(const std::function<bool(const MaskPixel&)>& fits) const {
    Masks found;
    for (const auto& [pixel, masks] : survey_.pixels) {
      if (fits(pixel)) found.add(masks);
    }
    return found;
  }
  Masks all() const {
    return with([](const MaskPixel&) { return true; });
  }

  auto pixels() const { return std::views::keys(survey_.pixels); }
  std::optional<int16_t> label(const MaskPixel& pixel) const {
    return values_.label_of(pixel, values_.source_);
  }
  double number(const MaskPixel& pixel) const {
    return number_in(pixel, values_.source_).value_or(NAN);
  }

  std::set<int16_t> classes_found() const {
    std::set<int16_t> found;
    for (const MaskPixel& pixel : pixels()) found.insert(label(pixel).value_or(kIgnored));
    found.erase(kIgnored);
    return found;
  }

  // Stops if there are such masks. A run that resumes has begun with the usual reading, and keeps
  // it.
  void doubt(const std::string& key, const Masks& masks, const std::string& text) const {
    if (masks.count > 0 && !context_.resumes())
      context_.config().refuse(key, fmt::format("{}: {}", name_of_(masks.first), text));
  }

  // The key gets the choice, so that the weights keep it.
  void choose(Source source) {
    constexpr std::array kNames{"values", "colors", "alpha"};
    values_.source_ = source;
    values_.source_name_ = kNames[static_cast<size_t>(source)];
  }

  void choose_source() {
    if (is_painted_in_alpha()) return choose(Source::alpha);
    if (values_.source_ == Source::values) choose_for_palettes();
    // Transparency adds nothing where it only repeats what the values say.
    Masks hiding = with([&](const MaskPixel& pixel) {
      if (pixel.alpha != 0 || values_.is_listed(number(pixel))) return false;
      const int16_t own = label(pixel).value_or(0);
      return own > 0 || (own == kIgnored && !pixel.in_palette);
    });
    hiding.add(survey_.with_shape_in_alpha);
    doubt("data.mask_source", hiding,
          "this mask's transparency and its values show different shapes. Set this to alpha to "
          "read the first, or to values to read the second.");
  }

  bool is_painted_in_alpha() const {
    std::set<double> colours;
    std::set<std::optional<double>> alphas;
    for (const MaskPixel& pixel : pixels()) {
      colours.insert(pixel.colour);
      alphas.insert(pixel.alpha);
    }
    return values_.num_classes_ <= 2 && colours.size() == 1 && alphas.size() > 1 &&
           !alphas.contains(std::nullopt);
  }

  // A palette's places are the classes, as in VOC. But an optimiser gives a grey mask a palette of
  // its levels, in any order, or fewer bits, and then those levels are the classes.
  void choose_for_palettes() {
    const Masks differing = with([&](const MaskPixel& pixel) {
      return values_.label_of(pixel, Source::values) != values_.label_of(pixel, Source::colors);
    });
    if (differing.count == 0) {
      if (foregrounds(Source::values).size() > 1) values_.source_ = Source::colors;
      return;
    }
    const auto misfits = [&](Source source) {
      return with([&](const MaskPixel& pixel) {
               return pixel.in_palette && !values_.label_of(pixel, source);
             })
          .count;
    };
    const int64_t of_values = misfits(Source::values);
    const int64_t of_colours = misfits(Source::colors);
    if (survey_.with_twins.count > 0 || (of_colours > 0 && of_colours >= of_values))
      return choose_places();
    // Nobody would show a class as a grey that is a class number, or as black.
    const Masks telling = with([&](const MaskPixel& pixel) {
      return pixel.in_palette &&
             (pixel.colour == 0 ? pixel.value != 0 : values_.label_of(pixel, Source::colors) > 0);
    });
    if (of_colours < of_values || telling.count > 0) return choose(Source::colors);

    // What is left is white in place 1. For two classes, the masks without a palette show its name.
    const auto plain_masks_have = [&](double value) {
      return with([&](const MaskPixel& pixel) {
               return !pixel.in_palette && pixel.value == value;
             }).count > 0;
    };
    if (values_.num_classes_ == 2 && !plain_masks_have(255)) return choose_places();
    if (values_.num_classes_ == 2 && !plain_masks_have(1)) return choose(Source::colors);
    doubt("data.mask_source", differing,
          "this mask's white is stored as a place in a palette, or in fewer than 8 bits. Set this "
          "to values if that stored number is its class, or to colors if it stands for 255.");
    choose(Source::values);
  }

  // A program that makes a palette for each picture puts the colours in any order.
  void choose_places() {
    choose(Source::values);
    std::map<double, double> colours;
    const Masks unlike = with([&](const MaskPixel& pixel) {
      return pixel.in_palette &&
             colours.emplace(pixel.value, pixel.colour).first->second != pixel.colour;
    });
    doubt("data.mask_source", unlike,
          "a place in this mask's palette has another colour in other masks. If the colours are "
          "the classes, list them in data.mask_values. If the places are, set this to values.");
  }

  // Masks that were drawn from polygons often declare their background as missing data.
  void check_missing_data() const {
    if (values_.ignored_) return;
    const Masks classed = with([&](const MaskPixel& pixel) {
      return pixel.is_missing && !values_.is_listed(number(pixel)) && label(pixel) >= 0;
    });
    doubt("data.ignore_values", classed,
          "the value that this mask declares as missing data, in GDAL_NODATA, is also a class. "
          "List it here to ignore it, or set this to [] to keep the class.");
  }

  // The numbers that would all be a binary task's foreground, though no key says so.
  std::set<double> foregrounds(Source source) const {
    std::set<double> found;
    if (values_.num_classes_ > 1 || values_.threshold_ || !values_.mapped_.empty()) return found;
    for (const MaskPixel& pixel : pixels()) {
      if (values_.label_of(pixel, source) == 1) found.insert(*number_in(pixel, source));
    }
    return found;
  }

  void check_foreground() const {
    const std::set<double> found = foregrounds(values_.source_);
    if (found.size() < 2) return;
    const double largest = *found.rbegin();
    doubt("data.ignore_values",
          with([&](const MaskPixel& pixel) { return number(pixel) == largest; }),
          fmt::format("the masks have {0}, so {1} may be foreground or be ignored. Set this to "
                      "[{1}], or data.mask_threshold to 1.",
                      fmt::join(found, " and "), largest));
  }

  // By custom 255 is ignored, but it is also what a picture of the last class has.
  void settle_white() {
    const Masks white = with([&](const MaskPixel& pixel) {
      return number(pixel) == 255 && label(pixel) == kIgnored && !pixel.is_missing;
    });
    if (white.count == 0 || values_.ignored_) return;
    const std::set<int16_t> found = classes_found();
    const auto last = static_cast<int16_t>(values_.num_classes_ - 1);
    const bool are_numbers = values_.mapped_.empty() && !values_.reduce_zero_label_;
    if (are_numbers && last == 1 && !found.contains(last) && context_.trains()) {
      values_.mapped_ = {{"0", 0}, {"255", 1}};
      values_.table_ = {{0, 0}, {255, 1}};
      return context_.note("The masks have only 0 and 255, which are the two classes.");
    }
    const bool takes_last_place = context_.trains() && std::ssize(found) == last;
    if (are_numbers && !found.contains(last) && (takes_last_place || found.size() <= 1)) {
      doubt("data.mask_values", white,
            fmt::format("the masks have 255, and class {} is in none. If 255 is a class, list the "
                        "value of each class here. If it is to be ignored, set data.ignore_values "
                        "to [255].",
                        last));
    }
    // The weights keep this, so that a few masks of 0 and 255 are later read alike.
    values_.ignored_ = std::vector<std::string>{"255", "-100"};
    values_.table_.insert({{255, kIgnored}, {-100, kIgnored}});
  }

  MaskValues& values_;
  Context& context_;
  const MaskSurvey& survey_;
  const std::function<std::string(int64_t)>& name_of_;
};

MaskSurvey::Masks MaskValues::settle(Context& context, const MaskSurvey& survey,
                                     const std::function<std::string(int64_t)>& name_of) {
  Decision decision(*this, context, survey, name_of);
  decision.make();
  return decision.without_meaning();
}

}  // namespace lockstep::trainer::segment
