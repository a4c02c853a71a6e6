import os

import numpy
import pytest

from tests.support.forked_ranks import RankError, named

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("split")]

SPLIT = """
    two_models_with_buckets_that_some_ranks_start_early derivatives_by_experts_that_some_ranks_skip
    backward_pass_that_fails_and_is_repeated argument_that_is_used_only_later branch_on_the_largest_value
    flattened_output_that_starts_at_zero counters_that_are_hard_to_find gradients_of_a_hidden_layer
    jacobian_in_one_pass record_that_begins_later models_of_several_folds
    fewer_rows_than_ranks batch_norm_on_images batch_norm_on_large_images
    statistics_by_hand own_loss_with_ignored_labels
    own_masked_mean_and_a_penalty own_sum_set_against_the_number_of_rows
    loss_kept_in_an_attribute features_from_a_hook recurrent_with_time_first
    hidden_state_in_an_attribute packed_sequences square_mask_as_large_as_the_batch gradient_penalty
    derivatives_by_inputs_and_parameters experts_that_some_ranks_skip checkpointed_activations several_buckets
    unpacked_to_the_longest_row bags_with_offsets batch_size_in_an_attribute any_and_all_of_the_batch
    samples_between_the_steps masks_of_both_kinds_as_large_as_the_batch
    sparse_embedding frozen_teacher_and_a_free_parameter distribution_as_output closure_of_lbfgs
    random_numbers_for_the_whole_batch large_outputs large_outputs_used_in_other_ways
"""
WHOLE = {
    "attention_between_rows": "its result for a row depends on the other rows",
    "mixing_behind_a_gate_at_zero": "its gradient for a row depends on the other rows",
    "mixing_that_begins_later": "depends on the other rows",
    "mixing_by_familiar_functions": "depends on the other rows",
    "mixing_at_random": "depends on the other rows",
    "mixing_whose_weight_leaves_zero": "depends on the other rows",
    "mixing_before_a_layer_at_zero": "depends on the other rows",
    "mixing_behind_a_buffer_at_zero": "depends on the other rows",
    "mixing_that_starts_below_rounding": "depends on the other rows",
    "batch_norm_in_chunks": "depending on their number",
    "branch_on_a_norm": "it combines its rows with `norm`",
    "embedding_with_a_largest_norm": "it keeps a record",
    "forward_mode_derivative": "forward-mode",
    "counts_in_an_array": "it keeps a record",
    "reductions_that_some_ranks_skip": "combines its rows only for some of them",
    "reduction_that_a_rank_skips_later": "rows",  # the words depend on whether a check picks the odd row
    "error_for_one_row_that_the_loop_catches": "IndexError",
    "mixing_by_sorted_random_numbers": "depends on the other rows",
    "positions_by_row": "depends on the other rows",
    "divided_by_the_number_of_rows": "or on their number",
    "batch_size_as_a_literal": "it fails on a part of the batch (RuntimeError: shape '[8, 4]' is invalid",
    "record_of_rows": "it keeps a record",
    "argument_changed_in_place": "changes one of its arguments",
    "gradients_clamped_by_a_hook": "a parameter has a gradient hook",
    "checkpoint_around_the_model": "it is called from `torch.utils.checkpoint`",
    "edges_of_a_graph": "it fails on a part of the batch (IndexError",
    "towers_of_a_contrastive_model": "depends on the other rows",
}


@pytest.mark.parametrize("name", SPLIT.split())
def test_a_split_training_gives_one_process_s_result(same_as_one_process, name):
    reports = same_as_one_process(3, named("trainings", name))
    assert reports
    assert [reason for _, _, reason in reports if reason] == []


@pytest.mark.parametrize("name", WHOLE)
def test_a_call_that_cannot_be_split_runs_whole_and_says_why(same_as_one_process, ranks, name):
    ranks(2).run(named("trainings", "batch_norm_on_images"))  # or the training would be stopped
    reports = same_as_one_process(2, named("trainings", name))
    assert any(WHOLE[name] in reason for _, _, reason in reports), reports


def test_the_card_is_told_each_model_s_name_and_shares(ranks):
    [(_, reports), *_] = ranks(3).run(named("trainings", "towers_of_a_contrastive_model"))
    split = {name: shares for (name, _, reason), shares in reports.items() if not reason}
    assert split == {"model.left": [3, 3, 2], "model.right": [3, 3, 2]}


@pytest.mark.parametrize("seed", range(int(os.environ.get("TRAINING_SEEDS", 24))))
def test_a_random_training_gives_one_process_s_result(same_as_one_process, ranks, seed):
    size = 2 + seed % 2
    ranks(size).run(named("trainings", "closure_of_lbfgs"))  # or one that mixes rows would be stopped
    reports = same_as_one_process(size, named("random_trainings", "train"), seed)
    assert reports
    assert all("depends on the other rows" in reason for _, _, reason in reports if reason), reports


@pytest.mark.parametrize(
    ("name", "tolerance", "imports"),
    [
        ("many_batch_norms", 0.01, []),
        ("autocast_with_a_scaler", 0.02, []),
        ("compiled", 1e-8, []),
        ("language_model_with_an_adapter", 1e-5, ["peft", "transformers.models.llama.modeling_llama"]),
    ],
)
def test_libraries_around_the_model_work(same_as_one_process, name, tolerance, imports):
    reports = same_as_one_process(2, named("trainings", name), tolerance=tolerance, imports=imports)
    assert {reason for _, is_training, reason in reports if is_training} == {""}


def test_each_row_gets_its_own_dropout_and_the_ranks_still_draw_alike(ranks):
    (first, reports), (second, _) = ranks(2).run(named("trainings", "dropout"))
    numpy.testing.assert_equal(first, second)
    masks, gradient, numbers, _ = first
    assert list(reports.values()) == [[3, 3]]
    assert len({mask.tobytes() for mask in masks}) == 12
    assert 0.95 < masks.mean() < 1.05
    numpy.testing.assert_allclose(gradient, masks.sum(0), atol=1e-6)  # recomputed with the same masks
    assert len(set(numbers.round(6).flat)) == 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("without_a_module", "Nothing in this training can be split.*Only calls of a `torch.nn.Module`"),
        ("one_row_at_a_time", "all 2 ranks would do the same work. `model` runs whole.*a single row"),
        ("other_batches_on_each_rank", "no longer run the same steps: they give `model` different batches"),
        ("other_labels_on_each_rank", "no longer run the same steps: they differ on the loss"),
        ("backward_pass_that_fails_on_one_rank", "rank 0 fails in a backward pass .ZeroDivisionError"),
        ("mixing_that_begins_on_the_same_line", "can no longer be: .* between calls 1 and 32"),
        ("backward_pass_in_a_thread", "must start in the cell's own thread"),
        ("more_steps_on_one_rank", "rank 0 has finished while rank 1 calls `model`"),
    ],
)
def test_a_training_that_is_idle_or_out_of_step_is_stopped_with_the_cause(ranks, name, message):
    with pytest.raises(RankError, match=message):
        ranks(2, is_new=True).run(named("trainings", name))
