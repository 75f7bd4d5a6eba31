#include "judge.h"

#include <fmt/format.h>

namespace lockstep::trainer::language {
namespace {

double job_timeout_s(const Config& config) {
  const char* const variable = std::getenv("LOCKSTEP_TIMEOUT_S");
  return config.get<std::optional<double>>("distributed.timeout_s")
      .value_or(variable != nullptr ? std::strtod(variable, nullptr) : 600);
}

}  // namespace

void Judge::declare(Keys& keys) {
  keys.add("grpo.rewards", &functions_);
  keys.add("grpo.reward_weights", &weights_);
  keys.add("grpo.reward_timeout_s", &timeout_s_).above(0);
}

void Judge::open(Context& context, const TextData& data, const Policy& policy) {
  context_ = &context;
  const Config& config = context.config();
  if (functions_.empty())
    config.refuse("grpo.rewards", "name a function, as in [\"rewards.py:accuracy\"].");
  if (weights_.empty()) weights_.assign(functions_.size(), 1);
  if (weights_.size() != functions_.size())
    config.refuse("grpo.reward_weights", "give one for each of grpo.rewards.");
  if (!timeout_s_) timeout_s_ = job_timeout_s(config);

  for (const auto& rows : {data.train, data.val}) {
    for (int64_t index = 0; rows && index < rows->size(); ++index) {
      const io::Json row = io::parse_json(rows->row(index).columns);
      for (const auto& column : row.items()) columns_.insert(column.key());
    }
  }
  reads_text_ = data.is_text();
  for (std::string& function : functions_) {
    const size_t colon = function.rfind(':');
    std::string name = function.substr(colon + 1);
    names_.push_back(std::ranges::count(names_, name) > 0
                         ? fmt::format("{}_{}", name, names_.size() + 1)
                         : name);
    if (registered_.contains(function)) continue;
    if (colon == std::string::npos)
      config.refuse(
          "grpo.rewards",
          fmt::format("no reward \"{}\" is registered. Name one in Python as FILE.py:FUNCTION.",
                      function));
    function = fmt::format("{}:{}",
                           config.locate("grpo.rewards", function.substr(0, colon)).string(), name);
    reads_text_ |= has_tokenizer(policy.tokenizer());
    try {
      const io::Json imported = helper_.call("load_reward", {{"name", function}});
      context.depends_on("grpo.rewards", imported.get<std::vector<std::filesystem::path>>());
    } catch (const std::invalid_argument& error) {
      config.refuse("grpo.rewards", error.what());
    }
  }
}

std::vector<std::optional<double>> Judge::call(size_t function,
                                               const std::vector<Completion>& completions,
                                               const io::Json& for_python) const {
  const std::string& name = functions_[function];
  const Scope slow = context_->group().slow_section("the reward " + name);
  std::vector<std::optional<double>> scores;
  try {
    if (const auto found = registered_.find(name); found != registered_.end()) {
      std::ranges::transform(completions, std::back_inserter(scores), found->second);
    } else {
      for (const io::Json& score : helper_.call("reward", {{"name", name}, {"batch", for_python}},
                                                Helper::Seconds(*timeout_s_)))
        scores.push_back(score.is_null() ? std::nullopt : std::optional(score.get<double>()));
    }
  } catch (const Helper::Timeout&) {
    throw std::runtime_error(
        fmt::format("the reward {} has stalled: it gave no answer in {} s. Mend it, or raise "
                    "grpo.reward_timeout_s.",
                    name, *timeout_s_));
  } catch (const std::exception& error) {
    throw std::runtime_error(fmt::format("the reward {} failed: {}", name, error.what()));
  }
  if (std::ranges::any_of(scores, [](const auto& score) { return std::isinf(score.value_or(0)); }))
    throw std::runtime_error(
        fmt::format("the reward {} returned infinity. Return a finite number, or none.", name));
  return scores;
}

at::Tensor Judge::score(const std::vector<Completion>& completions,
                        const std::vector<std::string>& prompts,
                        const std::filesystem::path& source, int64_t step) const {
  io::Json for_python{{"source", source}, {"step", step}, {"columns", columns_}};
  for (size_t row = 0; row < completions.size(); ++row) {
    const Completion& each = completions[row];
    for_python["rows"].push_back({{"row", each.row},
                                  {"prompt", prompts[row]},
                                  {"text", each.text},
                                  {"ids", each.completion_ids}});
  }
  const size_t count = functions_.size();
  std::vector<double> own(completions.size() * count);
  const ProcessGroup& group = context_->group();
  group.together([&] {
    for (size_t function = 0; function < count && !completions.empty(); ++function) {
      const auto scores = call(function, completions, for_python);
      for (size_t row = 0; row < scores.size(); ++row)
        own[(row * count) + function] = scores[row].value_or(NAN);
    }
  });
  std::string all;
  for (const std::string& bytes :
       group.all_gather({reinterpret_cast<const char*>(own.data()), own.size() * sizeof(double)}))
    all += bytes;
  const at::Tensor scores =
      at::empty({static_cast<int64_t>(all.size() / sizeof(double) / count), std::ssize(functions_)},
                at::kDouble);
  all.copy(static_cast<char*>(scores.data_ptr()), all.size());
  return scores;
}

}  // namespace lockstep::trainer::language
