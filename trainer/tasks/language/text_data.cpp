#include "text_data.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/data/images.h>
#include <lockstep/io/file.h>
#include <lockstep/trainer/tasks/common/split.h>
#include <lockstep/trainer/tasks/language/chats.h>

namespace lockstep::trainer::language {
namespace {

namespace fs = std::filesystem;

// It follows from the row's content, so that copies of a row land on one side of the split.
// The row is whole, so that data.max_length moves none to the other side.
uint64_t lot_of(const Row& row, uint64_t seed) {
  const std::vector<int32_t>& tokens = row.sides[0].tokens;
  uint64_t lot = io::checksum(
      {reinterpret_cast<const char*>(tokens.data()), tokens.size() * sizeof(int32_t)}, seed);
  for (const fs::path& image : row.images) lot = io::checksum(image.filename().native(), lot);
  return lot;
}

// Whether so many tokens of each side hold all its images and a target.
bool can_cut(const Row& row, int64_t kept, int64_t image_token) {
  return kept > 1 && std::ranges::all_of(row.sides, [&](const TokenRun& side) {
           const int64_t end = std::min(kept, std::ssize(side.tokens));
           const auto images =
               std::count(side.tokens.begin(), side.tokens.begin() + end, image_token);
           return images == std::ssize(row.images) &&
                  std::count(side.labels.begin() + 1, side.labels.begin() + end, kIgnored) <
                      end - 1;
         });
}

// How many rows of `part` are in `whole` too.
int64_t count_shared(const Rows& part, const Rows& whole) {
  std::multiset<uint64_t> lots;
  for (const MeasuredRow& row : part.measured) lots.insert(lot_of(part.read(row.place), 0));
  for (const MeasuredRow& row : whole.measured) lots.erase(lot_of(whole.read(row.place), 0));
  return std::ssize(part.measured) - std::ssize(lots);
}

}  // namespace

void TextData::declare(Keys& keys, RowKind kind) {
  keys.add("data.format", &format_).one_of({"jsonl", "chat"}).fixed();
  keys.add("data.max_length", &max_length_).at_least(2);
  if (kind == RowKind::targets) keys.add("data.packing", &packing_).fixed();
  keys.add("data.val_fraction", &val_fraction_).at_least(0).below(1).fixed().saved_with_weights();
  keys.add("data.chat_template", &chat_template_).input();
  keys.add("data.raw_strings", &raw_strings_);
  keys.add("data.ignore_columns", &ignored_columns_).saved_with_weights();
  has_rewards_ = kind == RowKind::prompt;
}

RowFormat TextData::row_format(RowKind kind, const fs::path& source) const {
  const models::CausalLmOptions& options = policy_->model().options();
  return {kind,
          options.vocabulary,
          options.vision ? std::optional(options.vision->image_token) : std::nullopt,
          source,
          /*is_tokenized=*/false,
          ignored_columns_};
}

io::Json TextData::helper_settings(RowKind kind) const {
  if (!has_tokenizer(policy_->tokenizer())) {
    context_->config().refuse("model.weights",
                              fmt::format("{} has no tokenizer, which text needs. Copy the model's "
                                          "tokenizer files there, or give token ids.",
                                          policy_->tokenizer().string()));
  }
  constexpr std::array kKinds{"targets", "pair", "prompt"};
  io::Json settings{{"kind", kKinds.at(static_cast<size_t>(kind))},
                    {"takes_images", policy_->model().options().vision.has_value()},
                    {"raw_strings", raw_strings_},
                    {"ignore_columns", ignored_columns_},
                    {"for_rewards", has_rewards_}};
  if (!chat_template_.empty())
    settings["template"] = io::InputFile(chat_template_).read_all(1 << 20);
  return settings;
}

MeasuredRow TextData::measure(const Row& row, const RowFormat& format) const {
  MeasuredRow measured{.place = {.line = row.line}};
  for (const fs::path& image : row.images) {
    try {
      const auto [height, width] = data::image_size(image);
      const auto [down, across] =
          models::image_cells(height, width, *policy_->model().options().vision);
      measured.of_images += down * across;
    } catch (const std::invalid_argument& error) {
      const bool lists_faults = context_->command() == Command::check ||
                                context_->config().get<int64_t>("data.skip_unreadable") > 0;
      if (!lists_faults) refuse_row(format.source, row.line, error.what());
      measured.of_images += 1;
    }
  }
  const int64_t added = measured.of_images - std::ssize(row.images);
  measured.length =
      added + std::max(std::ssize(row.sides.front().tokens), std::ssize(row.sides.back().tokens));
  if (is_left_out(measured) &&
      can_cut(row, *max_length_ - added, format.image_token.value_or(-1))) {
    measured.cut_to = *max_length_ - added;
    measured.length = *max_length_;
  }
  return measured;
}

// Training leaves out a row that cannot be cut. Validation and `generate` take it whole.
bool TextData::is_left_out(const MeasuredRow& row) const {
  return max_length_ && row.length > *max_length_;
}

void TextData::check_positions(const MeasuredRow& row, const fs::path& source) const {
  const int64_t positions = policy_->model().options().max_positions;
  if (row.length <= positions) return;
  refuse_row(source, row.place.line,
             fmt::format("it has {} tokens, and the model takes {}. {}", row.length, positions,
                         is_left_out(row) ? "data.max_length cuts no prompt, so shorten it."
                                          : "Shorten it, or set data.max_length to at most that."));
}

Rows TextData::read(const std::string& key, const fs::path& source, RowKind kind) {
  RowFormat format = row_format(kind, source);
  format.is_tokenized = format_ == "chat" && !holds_ids(source);
  const auto checked = [&](const Row& row) {
    const MeasuredRow measured = measure(row, format);
    if (key == "data.val" || !is_left_out(measured)) check_positions(measured, source);
    return measured;
  };
  Rows rows{.source = source};
  fs::path ids = source;
  if (format.is_tokenized) {
    const TokenizedChats chats = tokenize_chats(
        *context_, helper_,
        {source, policy_->tokenizer(), helper_settings(kind),
         [&, number = int64_t{0}](std::string_view line) mutable {
           checked(parse_row(line, ++number, format));
         },
         fmt::format("{} {} {} {}", key, policy_->folder().string(), max_length_.value_or(0),
                     static_cast<int>(context_->command()))});
    is_text_ = true;
    ids = chats.ids;
    rows.checksum = chats.checksum;
    add_end_tokens(chats.end_tokens);
  } else {
    rows.checksum = io::InputFile(source).checksum();
  }
  const auto file = std::make_shared<RowFile>(ids, format);
  rows.read = [file](const RowPlace& place) { return file->read(place); };
  std::vector<fs::path> images;
  file->scan([&](const Row& row, const RowPlace& place) {
    stop_if_signalled();
    rows.measured.emplace_back(checked(row)).place = place;
    // Those in the cache are copies from inside the source.
    std::ranges::copy_if(row.images, std::back_inserter(images), [&](const fs::path& image) {
      return !format.is_tokenized || image.parent_path() != ids.parent_path();
    });
  });
  if (!images.empty()) context_->depends_on(key, std::move(images));
  return rows;
}

Rows TextData::hold_out(Rows& rows, bool as_prompts) {
  Rows part{split_off(*context_, rows.measured, val_fraction_,
                      [&](const MeasuredRow& row, uint64_t seed) {
                        return Lot{lot_of(rows.read(row.place), seed)};
                      }),
            rows.read, rows.source, rows.checksum};
  if (!as_prompts) return part;
  std::set<int64_t> lines;
  for (const MeasuredRow& row : part.measured) lines.insert(row.place.line);
  part = read("data.train", rows.source, RowKind::prompt);
  std::erase_if(part.measured,
                [&](const MeasuredRow& row) { return !lines.contains(row.place.line); });
  return part;
}

std::shared_ptr<Tokens> TextData::dataset(Rows rows, bool trains) const {
  const auto tell = [&](const auto& applies, const char* what) {
    const auto first = std::ranges::find_if(rows.measured, applies);
    if (first == rows.measured.end()) return;
    context_->note(fmt::format("warning: {} {} rows of {}, such as line {}, {}",
                               std::ranges::count_if(rows.measured, applies),
                               trains ? "training" : "validation", rows.source.string(),
                               first->place.line, what));
  };
  tell([](const MeasuredRow& row) { return row.cut_to.has_value(); },
       "are cut to data.max_length.");
  if (trains) {
    const auto left_out = [&](const MeasuredRow& row) { return is_left_out(row); };
    tell(left_out, "are left out, since data.max_length ends within their prompts.");
    std::erase_if(rows.measured, left_out);
    if (rows.measured.empty())
      context_->config().refuse("data.max_length",
                                "it leaves no row. Raise it, or lower data.max_pixels.");
  }
  for (const MeasuredRow& row : rows.measured) check_positions(row, rows.source);
  return std::make_shared<Tokens>(std::move(rows), policy_->model().options().vision,
                                  trains && packing_ ? max_length_ : std::nullopt);
}

void TextData::add_end_tokens(const std::vector<int64_t>& tokens) {
  for (const int64_t token : tokens) {
    if (std::ranges::count(end_tokens_, token) == 0) end_tokens_.push_back(token);
  }
}

void TextData::open(Context& context, const Policy& policy, RowKind kind, bool as_prompts) {
  context_ = &context;
  policy_ = &policy;
  end_tokens_ = policy.end_tokens();
  if (packing_ && !max_length_)
    context.config().refuse("data.packing",
                            "it fills each sample up to data.max_length. Set that.");
  const bool splits =
      context.val_path().empty() && val_fraction_ > 0 && !context.train_path().empty();
  Rows of_train;
  if (context.trains() || splits) of_train = read("data.train", context.train_path(), kind);
  if (splits) val = dataset(hold_out(of_train, as_prompts), /*trains=*/false);
  if (!context.val_path().empty()) {
    Rows rows = read("data.val", context.val_path(), as_prompts ? RowKind::prompt : kind);
    // The trainer compares whole samples, and so cannot see into packed ones.
    if (const int64_t shared = packing_ && context.trains() ? count_shared(rows, of_train) : 0) {
      context.note(fmt::format("warning: {} of the {} validation samples are in data.train too.",
                               shared, rows.measured.size()));
    }
    val = dataset(std::move(rows), /*trains=*/false);
  }
  if (context.trains()) train = dataset(std::move(of_train), /*trains=*/true);
}

void TextData::open_prompt(Context& context, const Policy& policy, const std::string& prompt,
                           const std::vector<fs::path>& images) {
  context_ = &context;
  policy_ = &policy;
  is_text_ = true;
  io::Json settings = helper_settings(RowKind::prompt);
  settings.update({{"row", {{"prompt", prompt}, {"images", images}}},
                   {"tokenizer", policy.tokenizer()},
                   {"ignore_columns", io::Json::array()}});
  const io::Json result = helper_.call("tokenize_row", settings);
  end_tokens_ = policy.end_tokens();
  add_end_tokens(result["end_tokens"]);
  const RowFormat format = row_format(RowKind::prompt, "generate.prompt");
  const Row row = parse_row(io::to_text(result["ids"]), 1, format);
  val =
      dataset({{measure(row, format)}, [row](const RowPlace&) { return Row(row); }, format.source},
              /*trains=*/false);
}

std::vector<std::string> TextData::decode(const std::vector<std::vector<int64_t>>& ids,
                                          bool by_tokenizer, bool keeps_special) const {
  if (by_tokenizer && !ids.empty())
    return helper_.call(
        "decode",
        {{"tokenizer", policy_->tokenizer()}, {"rows", ids}, {"keeps_special", keeps_special}});
  std::vector<std::string> texts;
  for (const std::vector<int64_t>& row : ids)
    texts.push_back(fmt::format("{}", fmt::join(row, " ")));
  return texts;
}

std::string TextData::show_row() const {
  const Row row = train->row(0);
  std::string text =
      fmt::format("{} as the model sees it, with its targets in ⟦ ⟧:\n", train->name_of(0));
  for (const TokenRun& side : row.sides) {
    // The parts are context and targets in turn.
    std::vector<std::vector<int64_t>> parts(1);
    for (size_t at = 0; at < side.tokens.size(); ++at) {
      if ((at > 0 && side.labels[at] != kIgnored) != (parts.size() % 2 == 0)) parts.emplace_back();
      parts.back().push_back(side.tokens[at]);
    }
    const std::vector<std::string> texts = decode(parts, is_text(), /*keeps_special=*/true);
    for (size_t part = 0; part < texts.size(); ++part)
      text += part % 2 == 0 ? texts[part] : "⟦" + texts[part] + "⟧";
    text += '\n';
  }
  if (row.images.empty()) return text;
  return text + fmt::format("Its {} images become {} tokens.\n", row.images.size(),
                            train->rows_of(0).front().of_images);
}

}  // namespace lockstep::trainer::language
