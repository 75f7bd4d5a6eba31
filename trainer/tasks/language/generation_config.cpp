#include "generation_config.h"

namespace lockstep::trainer::language {
namespace {

void refuse_other_decoding(io::JsonFields& file) {
  for (const char* key : {"num_beams", "num_beam_groups", "num_return_sequences", "typical_p",
                          "guidance_scale", "encoder_repetition_penalty"})
    file.allow(key, {1});
  for (const char* key : {"min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size",
                          "epsilon_cutoff", "eta_cutoff", "penalty_alpha"})
    file.allow(key, {0});
  for (const char* key : {"token_healing", "use_mtp"}) file.allow(key, {false});
  for (const char* key : {"bad_words_ids", "suppress_tokens", "begin_suppress_tokens",
                          "stop_strings", "force_words_ids", "sequence_bias", "constraints"})
    file.allow(key, {io::Json::array()});
  for (const char* key :
       {"top_h", "forced_bos_token_id", "forced_eos_token_id", "dola_layers",
        "exponential_decay_length_penalty", "watermarking_config", "assistant_ensemble_weight"})
    file.allow(key, {});
  file.allow("cache_implementation", {"dynamic", "static", "offloaded", "offloaded_static",
                                      "sliding_window", "hybrid", "paged"});
}

void refuse_unknown_settings(io::JsonFields& file) {
  // generate.max_new_tokens goes before the limits, and only beam search reads the next three.
  file.harmless({"max_length", "max_time", "early_stopping", "length_penalty", "diversity_penalty",
                 "bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"});
  // How transformers reaches the same tokens, and what it returns beside them.
  file.harmless({"use_cache",
                 "cache_config",
                 "max_cache_len",
                 "compile_config",
                 "disable_compile",
                 "continuous_batching_config",
                 "low_memory",
                 "prefill_chunk_size",
                 "attn_implementation",
                 "renormalize_logits",
                 "remove_invalid_values",
                 "output_attentions",
                 "output_hidden_states",
                 "output_scores",
                 "output_logits",
                 "return_dict_in_generate",
                 "is_assistant",
                 "num_assistant_tokens",
                 "num_assistant_tokens_schedule",
                 "assistant_confidence_threshold",
                 "assistant_early_exit",
                 "assistant_lookbehind",
                 "target_lookbehind",
                 "prompt_lookup_num_tokens",
                 "max_matching_ngram_size",
                 "speculation_type"});
  file.refuse_the_rest();
}

}  // namespace

void take_generation_config(Context& context, const Policy& policy,
                            models::GenerationOptions& options) {
  options.end_tokens = policy.end_tokens();
  // Older versions of transformers kept these settings in the model's config.
  const std::filesystem::path own = policy.generation_config();
  const std::filesystem::path path = io::is_there(own) ? own : policy.folder() / "config.json";
  io::JsonFields file(path, "Remove it from the file to generate without it.");
  refuse_other_decoding(file);

  std::vector<std::string> taken;
  const auto take = [&]<class T>(const std::string& key, T& value, T absent) {
    const T of_model = file.get<T>(key, absent);
    if (context.config().is_set("generate." + key) || of_model == value) return;
    if (of_model < 0 || of_model > (1 << 20))
      file.refuse(fmt::format("\"{0}\" cannot be {1}. Set generate.{0}.", key, of_model));
    value = of_model;
    taken.push_back(fmt::format("{} {}", key, value));
  };
  take("max_new_tokens", options.max_new_tokens, options.max_new_tokens);
  take("min_new_tokens", options.min_new_tokens, options.min_new_tokens);
  take("repetition_penalty", options.repetition_penalty, options.repetition_penalty);
  file.harmless({"temperature", "top_k", "top_p", "min_p"});
  const bool samples = file.get<bool>("do_sample", false);
  if (samples) take("temperature", options.temperature, 1.0);
  if (options.temperature > 0) {
    constexpr int64_t kTopKOfTransformers = 50;
    take("top_k", options.top_k, samples ? kTopKOfTransformers : options.top_k);
    take("top_p", options.top_p, options.top_p);
    take("min_p", options.min_p, options.min_p);
  }
  if (path == own) refuse_unknown_settings(file);
  if (!taken.empty())
    context.note(fmt::format("From {}: {}.", path.string(), fmt::join(taken, ", ")));
}

}  // namespace lockstep::trainer::language
