"""The deliberate exceptions to the promise that a program for an earlier release keeps working."""

from itertools import product
from typing import NamedTuple


class Break(NamedTuple):
    title: str  # of its line in CHANGELOG.md, which has the upgrade step
    test: str  # that holds the new behaviour
    removed: tuple[str, ...] = ()  # the lines of a release's surface.txt that no longer hold


BREAKS = [
    Break("Protocol 5", "test_each_kind_of_mix_is_a_problem"),
    Break(
        "Sliding windows free their KV",
        "test_a_model_with_only_windows_serves_its_whole_context_from_a_small_pool",
    ),
    Break("Each key has its own cache", "test_cached_kv_is_its_keys_alone_in_pools_at_peers_and_on_disk"),
    Break(
        "`serve` always has a mesh token",
        "test_with_no_keys_a_local_process_can_neither_pull_kv_nor_drain_a_group",
    ),
    Break("Admin with no keys", "test_the_admin_key_goes_only_to_its_user_for_its_address"),
    Break("Host names and origins", "test_another_host_name_is_refused_but_for_probes"),
    Break("`serve` writes to a folder", "test_stored_responses_outlive_a_kill_and_a_restart"),
    Break("Services in one Redis", "test_a_name_or_a_token_parts_meshes_that_are_otherwise_alike"),
    Break("New weights wait for a drain", "test_unnamed_meshes_keep_to_their_own_weights_and_still_roll"),
    Break(
        "Groups must have the router's template",
        "test_a_group_of_another_model_turns_unready_so_that_a_rollout_stops",
    ),
    Break("Files are pinned", "test_restarted_services_serve_the_files_that_serve_started_with"),
    Break("`update` asks the hub", "test_an_update_asks_the_hub_and_prints_the_commit"),
    Break("A quota of responses", "test_a_key_at_its_quota_is_told_so_and_costs_nobody_a_response"),
    Break("Unknown logprobs", "test_a_logprob_that_the_journal_lacks_is_absent"),
    Break(
        "Fields that had no effect", "test_other_servers_samplers_and_constraints_are_refused_on_every_route"
    ),
    Break("Misspelt fields", "test_a_misspelt_strict_is_refused"),
    Break("Fields for reasoning", "test_fields_for_reasoning_and_verbosity_reach_the_template"),
    Break("Chats that lost text", "test_a_chat_that_cannot_be_shown_whole_is_refused"),
    Break("Special tokens in `echo`", "test_echo_is_the_prompt_as_it_was_written"),
    Break("`batch` can fail", "test_a_rerun_tries_the_failed_lines_again_also_across_a_kill"),
    Break("`--reasoning-parser` takes effect", "test_reasoning_is_split_from_the_answer"),
    Break("More vLLM flags are refused", "test_a_refusal_says_what_to_do"),
    Break("`--model-impl` takes effect", "test_flags_are_mapped"),
    Break("Booleans in `--config`", "test_a_templates_variables_have_yamls_types"),
    Break("Tokenizer options", "test_spaces_are_added_as_in_transformers"),
    Break("FP8 weights are not rounded", "test_every_value_is_widened_exactly"),
    Break("Checkpoints that contradict themselves", "test_tensors_that_disprove_the_config_are_refused"),
    Break("An adapter's own template or tokens", "test_an_adapter_s_own_template_must_be_the_served_one"),
    Break(
        "The launcher's own flags",
        "test_what_a_launcher_tells_its_services_has_no_flag_and_no_variable",
        tuple(
            f"command {command} --{name.lower().replace('_', '-')} {fact}"
            for command, name in [
                *product(["prefill", "decode"], ["CORE_TABLE", "WEIGHTS_DIGEST"]),
                ("router", "LAUNCHER_ADDRESS"),
            ]
            for fact in ("VALUE", f"from KVBATON_{name}")
        ),
    ),
    Break("Times in a trace", "test_a_bare_number_in_an_unclear_unit_is_refused_with_the_fix"),
]
