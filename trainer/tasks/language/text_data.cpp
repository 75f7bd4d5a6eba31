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
uint64_t lot_of(const Row& row, uint64_t seed) {
  const std::vector<int32_t>& tokens = row.sides[0].tokens;
  uint64_t lot = io::checksum(
      {reinterpret_cast<const char*>(tokens.data()), tokens.size() * sizeof(int32_t)}, seed);
  for (const fs::path& image : row.images) lot = io::checksum(image.filename().native(), lot);
  return lot;
}

// Returns false if that would cut off an image, or every target of a side.
bool truncate(MeasuredRow& row, int64_t length, int64_t image_token) {
  for (TokenRun& side : row.sides) {
    const int64_t kept = std::clamp<int64_t>(length - row.of_images, 1, std::ssize(side.tokens));
    side.tokens.resize(kept);
    side.labels.resize(kept);
    if (std::ranges::count(side.tokens, image_token) != std::ssize(row.images) ||
        std::count(side.labels.begin() + 1, side.labels.end(), kIgnored) == kept - 1)
      return false;
  }
  return true;
}

}  // namespace

void TextData::declare(Keys& keys, RowKind kind) {
  keys.add("data.format", &format_).one_of({"jsonl", "chat"}).fixed();
  keys.add("data.max_length", &max_length_).at_least(2);
  if (kind == RowKind::targets) keys.add("data.packing", &packing_).fixed();
  keys.add("data.val_fraction", &val_fraction_).at_least(0).below(1).fixed();
  keys.add("data.chat_template", &chat_template_).input();
  keys.add("data.raw_strings", &raw_strings_);
}

RowFormat TextData::row_format(RowKind kind, const fs::path& source) const {
  const models::CausalLmOptions& options = policy_->model().options();
  return {kind, options.vocabulary,
          options.vision ? std::optional(options.vision->image_token) : std::nullopt, source};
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
                    {"raw_strings", raw_strings_}};
  if (!chat_template_.empty())
    settings["template"] = io::InputFile(chat_template_).read_all(1 << 20);
  return settings;
}

std::vector<MeasuredRow> TextData::read(const fs::path& source, RowKind kind) {
  fs::path ids = source;
  if (is_text()) {
    const TokenizedChats chats =
        tokenize_chats(*context_, helper_, source, policy_->tokenizer(), helper_settings(kind));
    ids = chats.ids;
    std::ranges::copy(chats.end_tokens, std::back_inserter(end_tokens_));
  }
  return fit(read_rows(ids, row_format(kind, source)), source, kind);
}

std::vector<MeasuredRow> TextData::fit(std::vector<Row> rows, const fs::path& source,
                                       RowKind kind) const {
  const models::CausalLmOptions& options = policy_->model().options();
  const bool lists_faults = context_->command() == Command::check ||
                            context_->config().get<int64_t>("data.skip_unreadable") > 0;
  std::vector<MeasuredRow> kept;
  std::vector<int64_t> cut;
  std::vector<int64_t> dropped;
  for (Row& plain : rows) {
    MeasuredRow row{std::move(plain)};
    try {
      for (const fs::path& image : row.images) {
        const auto [height, width] = data::image_size(image);
        const auto [down, across] = models::image_cells(height, width, *options.vision);
        row.of_images += (down * across) - 1;
      }
    } catch (const std::invalid_argument& error) {
      if (!lists_faults) refuse_row(source, row.line, error.what());
    }
    if (max_length_ && row.length() > *max_length_) {
      const bool stays =
          kind != RowKind::prompt &&
          truncate(row, *max_length_, options.vision ? options.vision->image_token : -1);
      (stays ? cut : dropped).push_back(row.line);
      if (!stays) continue;
    }
    if (row.length() > options.max_positions) {
      refuse_row(
          source, row.line,
          fmt::format(
              "it has {} tokens, and the model takes {}. Shorten it, or set data.max_length.",
              row.length(), options.max_positions));
    }
    kept.push_back(std::move(row));
  }
  if (!cut.empty()) {
    context_->note(
        fmt::format("warning: {} rows of {} are cut to data.max_length, such as line {}.",
                    cut.size(), source.string(), cut[0]));
  }
  if (!dropped.empty()) {
    context_->note(
        fmt::format("warning: {} rows of {} are left out, such as line {}, since data.max_length "
                    "ends within their prompts.",
                    dropped.size(), source.string(), dropped[0]));
  }
  if (kept.empty())
    context_->config().refuse("data.max_length",
                              "it leaves no row. Raise it, or lower data.max_pixels.");
  return kept;
}

void TextData::open(Context& context, const Policy& policy, RowKind kind, bool as_prompts) {
  context_ = &context;
  policy_ = &policy;
  end_tokens_ = end_tokens_in(policy.folder());
  if (packing_ && !max_length_)
    context.config().refuse("data.packing",
                            "it fills each sample up to data.max_length. Set that.");
  const auto dataset = [&](std::vector<MeasuredRow> rows, const fs::path& source, bool packs) {
    return std::make_shared<Tokens>(std::move(rows), source, policy.model().options().vision,
                                    io::InputFile(source).checksum(),
                                    packs ? max_length_ : std::nullopt);
  };
  const bool splits =
      context.val_path().empty() && val_fraction_ > 0 && !context.train_path().empty();
  if (context.trains() || splits) {
    std::vector<MeasuredRow> rows = read(context.train_path(), kind);
    std::vector<MeasuredRow> held_out;
    const auto lot = [&](const Row& row) { return lot_of(row, context.seed()); };
    if (splits) held_out = split_off(rows, val_fraction_, lot);
    if (splits && as_prompts) {
      std::set<int64_t> lines;
      for (const Row& row : held_out) lines.insert(row.line);
      held_out = read(context.train_path(), RowKind::prompt);
      std::erase_if(held_out, [&](const Row& row) { return !lines.contains(row.line); });
    }
    if (splits) val = dataset(std::move(held_out), context.train_path(), false);
    if (splits && val->size() == 0)
      context.config().refuse("data.val_fraction", "it leaves no row for validation. Raise it.");
    train = dataset(std::move(rows), context.train_path(), packing_);
  }
  if (!context.val_path().empty())
    val = dataset(read(context.val_path(), as_prompts ? RowKind::prompt : kind), context.val_path(),
                  false);
}

void TextData::open_prompt(Context& context, const Policy& policy, const std::string& prompt,
                           const std::vector<fs::path>& images) {
  context_ = &context;
  policy_ = &policy;
  format_ = "chat";
  max_length_.reset();
  io::Json settings = helper_settings(RowKind::prompt);
  settings.update(
      {{"row", {{"prompt", prompt}, {"images", images}}}, {"tokenizer", policy.tokenizer()}});
  const io::Json result = helper_.call("tokenize_row", settings);
  end_tokens_ = end_tokens_in(policy.folder());
  std::ranges::copy(result["end_tokens"].get<std::vector<int64_t>>(),
                    std::back_inserter(end_tokens_));
  const fs::path source = "generate.prompt";
  val = std::make_shared<Tokens>(
      fit({parse_row(result["ids"], 1, row_format(RowKind::prompt, source))}, source,
          RowKind::prompt),
      source, policy.model().options().vision, 0);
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
  const MeasuredRow& row = train->row(0);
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
                            row.of_images + std::ssize(row.images));
}

}  // namespace lockstep::trainer::language
