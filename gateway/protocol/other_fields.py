"""The fields of a generation request that other servers define and kvbaton does not implement."""

from kvbaton.gateway.protocol.base import unsupported

# Labels, billing, routing, hints for caches and for hosted models, and settings that change no token.
_NO_EFFECT = """user metadata safety_identifier service_tier prompt_cache_key prompt_cache_options verbosity
    prompt_cache_retention cache_control prediction request_id session_id stream_interval mm_payload
    mm_processor_kwargs media_io_kwargs guided_decoding_backend truncation_side spaces_between_special_tokens
    provider route usage rid custom_labels stream_reasoning cache_prompt id_slot timings_per_token
    return_progress n_keep n_discard n_cache_reuse backend_sampling"""
# These only tune a sampler or a grammar that is refused unless it is off.
_TUNING = """mirostat_tau mirostat_eta dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers
    xtc_threshold dynatemp_exponent adaptive_decay smoothing_curve grammar_lazy grammar_triggers"""
NO_EFFECT = {*_NO_EFFECT.split(), *_TUNING.split()}

_OPENAI_AND_VLLM = (
    unsupported(
        """audio moderation web_search_options prompt_embeds prompt_logprobs truncate_prompt_tokens
        allowed_token_ids repetition_detection chat_template guided_grammar guided_whitespace_pattern
        structural_tag"""
    )
    | unsupported(
        """use_beam_search watermarking return_tokens_as_token_ids return_token_offsets
        return_prompt_text return_mm_kwargs early_stopping""",
        False,
    )
    | unsupported("bad_words logprob_token_ids logits_processors functions", [])
    | unsupported("kv_transfer_params ec_transfer_params vllm_xargs", {})
    | unsupported("best_of length_penalty", 1)
    | unsupported("include_reasoning", True)
    | unsupported("routed_experts_prompt_start", 0)
    | unsupported("thinking_token_budget", -1)
    | unsupported("function_call", "none", "auto")
    | unsupported("modalities", ["text"])
    | unsupported("suffix", "")
)
_SGLANG = (
    unsupported("input_ids task max_thinking_tokens")
    | unsupported("regex ebnf stop_regex lora_path custom_logit_processor", "", [])
    | unsupported("json_schema custom_params session_params sampling_params", "", {})
    | unsupported("no_stop_trim return_hidden_states return_routed_experts", False)
    | unsupported("watermark", {"enabled": False})
    | unsupported("separate_reasoning", True)
    | unsupported("min_new_tokens", 0)
)
_LLAMA_CPP = (
    unsupported("samplers")
    | unsupported("mirostat dry_multiplier xtc_probability dynatemp_range n_probs n_indent", 0)
    | unsupported("typical_p typ_p tfs_z repeat_penalty n_cmpl", 1)
    | unsupported("top_n_sigma t_max_predict_ms", 0, -1)
    | unsupported(
        "n_predict adaptive_target thinking_budget_tokens reasoning_budget_tokens reasoning_budget", -1
    )
    | unsupported("min_keep", 0, 1)
    | unsupported("grammar input_prefix input_suffix", "")
    | unsupported("lora preserved_tokens response_fields image_data", [])
    | unsupported("post_sampling_probs return_tokens thinking_forced_open", False)
    | unsupported("parse_tool_calls", True)
    | unsupported("reasoning_format", "auto", "deepseek")
)
_OPENROUTER = unsupported("preset") | unsupported("top_a", 0) | unsupported("transforms plugins", [])
# Those of transformers, Ollama, Aphrodite and Alibaba's API.
_OTHER_SERVERS = (
    unsupported(
        "mirostat_mode eta_cutoff epsilon_cutoff smoothing_factor no_repeat_ngram_size penalty_alpha", 0
    )
    | unsupported("tfs num_beams num_return_sequences guidance_scale", 1)
    | unsupported("num_predict thinking_budget", -1)
)
# What another route calls a field. A route that does not implement the name refuses it.
_OTHER_ROUTES = (
    unsupported(
        """prompt messages input system instructions previous_response_id max_completion_tokens
        max_output_tokens max_new_tokens max_tokens_to_sample text reasoning_effort output_config
        output_format thinking budget_tokens enable_thinking"""
    )
    | unsupported("tools stop_sequences documents", [])
    | unsupported("echo logprobs continue_final_message return_token_ids", False)
    | unsupported("parallel_tool_calls add_generation_prompt", True)
    | unsupported("top_logprobs", 0)
    | unsupported("tool_choice", "none", "auto")
    | unsupported("chat_template_kwargs reasoning", {})
)
UNSUPPORTED = _OPENAI_AND_VLLM | _SGLANG | _LLAMA_CPP | _OPENROUTER | _OTHER_SERVERS | _OTHER_ROUTES
