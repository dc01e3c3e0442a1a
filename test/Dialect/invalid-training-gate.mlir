// RUN: moe-opt %s --split-input-file --verify-diagnostics

func.func @unknown_result(%z: tensor<?x8xf32>) {
  // expected-error @below {{a gate cannot return 'loss', but only chosen_ids, counts, first_choice_loss, all_choices_loss, z_loss}}
  %0:2 = moe.gate %z top_k 2 returns(loss) : tensor<?x8xf32>
  return
}

// -----

func.func @two_capacities(%z: tensor<?x8xf32>) {
  // expected-error @below {{has both 'capacity' and 'capacity_factor'}}
  %0:2 = moe.gate %z top_k 2 capacity 3 capacity_factor 1.0 : tensor<?x8xf32>
  return
}

// -----

func.func @zero_factor(%z: tensor<?x8xf32>) {
  // expected-error @below {{expects a finite, positive 'capacity_factor', but got 0.0}}
  %0:2 = moe.gate %z top_k 2 capacity_factor 0.0 : tensor<?x8xf32>
  return
}

// -----

func.func @negative_evaluation_factor(%z: tensor<?x8xf32>) {
  // expected-error @below {{expects a finite, positive 'eval_capacity_factor', but got -2.0}}
  %0:2 = moe.gate %z top_k 2 capacity_factor 1.0 eval_capacity_factor -2.0 : tensor<?x8xf32>
  return
}

// -----

func.func @negative_minimum(%z: tensor<?x8xf32>) {
  // expected-error @below {{expects 'min_capacity' from 0 to 2147483647, but got -1}}
  %0:2 = moe.gate %z top_k 2 capacity_factor 1.0 min_capacity -1 : tensor<?x8xf32>
  return
}

// -----

func.func @evaluation_factor_alone(%z: tensor<?x8xf32>) {
  // expected-error @below {{has 'eval_capacity_factor' but no 'capacity_factor'}}
  %0:2 = moe.gate %z top_k 2 eval_capacity_factor 1.0 : tensor<?x8xf32>
  return
}

// -----

func.func @minimum_of_a_fixed_capacity(%z: tensor<?x8xf32>) {
  // expected-error @below {{has 'min_capacity' but no 'capacity_factor'}}
  %0:2 = moe.gate %z top_k 2 capacity 3 min_capacity 4 : tensor<?x8xf32>
  return
}

// -----

func.func @priority_without_drops(%z: tensor<?x8xf32>) {
  // expected-error @below {{has 'drop' but no 'capacity' or 'capacity_factor'}}
  %0:2 = moe.gate %z top_k 2 drop position : tensor<?x8xf32>
  return
}

// -----

func.func @after_no_drop(%z: tensor<?x8xf32>) {
  // expected-error @below {{has 'after_drop' but no 'capacity' or 'capacity_factor'}}
  %0:2 = moe.gate %z top_k 2 renormalize sum after_drop : tensor<?x8xf32>
  return
}

// -----

func.func @nothing_after_drop(%z: tensor<?x8xf32>) {
  // expected-error @below {{has 'after_drop' but no 'renormalize'}}
  %0:2 = moe.gate %z top_k 2 capacity 3 after_drop : tensor<?x8xf32>
  return
}

// -----

func.func @sample_without_noise(%z: tensor<?x8xf32>) {
  // expected-error @below {{has 'sample' but no 'seed' or 'sample_noise'}}
  %0:2 = moe.gate %z top_k 2 sample all_choices : tensor<?x8xf32>
  return
}

// -----

func.func @random_drop_without_noise(%z: tensor<?x8xf32>) {
  // expected-error @below {{has 'drop random' but no 'seed' or 'drop_keys'}}
  %0:2 = moe.gate %z top_k 2 capacity 3 drop random : tensor<?x8xf32>
  return
}

// -----

func.func @unused_seed(%z: tensor<?x8xf32>, %s: tensor<2xi64>) {
  // expected-error @below {{has 'seed' but no noise to draw from it}}
  %0:2 = moe.gate %z top_k 2 seed(%s : tensor<2xi64>) : tensor<?x8xf32>
  return
}

// -----

func.func @short_seed(%z: tensor<?x8xf32>, %a: tensor<1xi64>) {
  // expected-error @below {{must be tensor<2xi64> of a seed and an offset, but got 'tensor<1xi64>'}}
  %0:2 = moe.gate %z top_k 2 sample all_choices seed(%a : tensor<1xi64>) : tensor<?x8xf32>
  return
}

// -----

func.func @unused_noise(%z: tensor<?x8xf32>, %a: tensor<?x8xf32>) {
  // expected-error @below {{has 'sample_noise' but no 'sample'}}
  %0:2 = moe.gate %z top_k 2 sample_noise(%a : tensor<?x8xf32>) : tensor<?x8xf32>
  return
}

// -----

func.func @unused_keys(%z: tensor<?x8xf32>, %a: tensor<?x8xf32>) {
  // expected-error @below {{has 'drop_keys' but no 'drop random'}}
  %0:2 = moe.gate %z top_k 2 capacity 3 drop_keys(%a : tensor<?x8xf32>) : tensor<?x8xf32>
  return
}

// -----

func.func @no_later_choice(%z: tensor<?x8xf32>, %s: tensor<2xi64>) {
  // expected-error @below {{samples 'later_choices', but 'top_k' is 1}}
  %0:2 = moe.gate %z top_k 1 sample later_choices seed(%s : tensor<2xi64>) : tensor<?x8xf32>
  return
}

// -----

func.func @sample_with_a_bias(%z: tensor<?x8xf32>, %a: tensor<8xf32>) {
  // expected-error @below {{cannot have 'sample', which shifts logits, with 'selection_bias', which adds scores}}
  %0:2 = moe.gate %z top_k 2 sample all_choices evaluation selection_bias(%a : tensor<8xf32>) : tensor<?x8xf32>
  return
}

// -----

func.func @sinkhorn_with_summed_groups(%z: tensor<?x8xf32>) {
  // expected-error @below {{cannot have 'sinkhorn', which shifts logits, with 'group_score top2', which adds scores}}
  %0:2 = moe.gate %z top_k 2 sinkhorn groups 2 keep 1 group_score top2 : tensor<?x8xf32>
  return
}

// -----

func.func @passes_alone(%z: tensor<?x8xf32>) {
  // expected-error @below {{has 'max_passes' but no 'sinkhorn'}}
  %0:2 = moe.gate %z top_k 2 max_passes 3 : tensor<?x8xf32>
  return
}

// -----

func.func @no_passes(%z: tensor<?x8xf32>) {
  // expected-error @below {{expects 'max_passes' from 1 to 10000, but got 0}}
  %0:2 = moe.gate %z top_k 2 sinkhorn max_passes 0 : tensor<?x8xf32>
  return
}

// -----

func.func @long_mask(%z: tensor<4x8xf32>, %a: tensor<5xi8>) {
  // expected-error @below {{expects the same number of tokens, but 'logits' has 4 and 'mask' has 5}}
  %0:2 = moe.gate %z top_k 2 mask(%a : tensor<5xi8>) : tensor<4x8xf32>
  return
}

// -----

func.func @long_noise(%z: tensor<4x8xf32>, %a: tensor<5x8xf32>) {
  // expected-error @below {{expects the same number of tokens, but 'logits' has 4 and 'sample_noise' has 5}}
  %0:2 = moe.gate %z top_k 2 sample all_choices sample_noise(%a : tensor<5x8xf32>) : tensor<4x8xf32>
  return
}

// -----

func.func @narrow_noise(%z: tensor<?x8xf32>, %a: tensor<?x2xf32>) {
  // expected-error @below {{expects the same number of experts, but 'logits' has 8 and 'sample_noise' has 2}}
  %0:2 = moe.gate %z top_k 2 sample all_choices sample_noise(%a : tensor<?x2xf32>) : tensor<?x8xf32>
  return
}

// -----

func.func @long_keys(%z: tensor<4x8xf32>, %a: tensor<5x8xf32>) {
  // expected-error @below {{expects the same number of tokens, but 'logits' has 4 and 'drop_keys' has 5}}
  %0:2 = moe.gate %z top_k 2 capacity 3 drop random drop_keys(%a : tensor<5x8xf32>) : tensor<4x8xf32>
  return
}

// -----

func.func @narrow_keys(%z: tensor<?x8xf32>, %a: tensor<?x2xf32>) {
  // expected-error @below {{expects the same number of experts, but 'logits' has 8 and 'drop_keys' has 2}}
  %0:2 = moe.gate %z top_k 2 capacity 3 drop random drop_keys(%a : tensor<?x2xf32>) : tensor<?x8xf32>
  return
}

// -----

func.func @mask_of_other_tokens(%x: tensor<4x8xf32>, %m: tensor<5xi8>) {
  // expected-error @below {{expects the same number of tokens, but 'x' has 4 and 'mask' has 5}}
  %0 = moe.mask %x by %m : tensor<4x8xf32>, tensor<5xi8>
  return
}

// -----

func.func @half_a_range(%s: tensor<2xi64>, %z: tensor<?x8xf32>) {
  // expected-error @below {{expects 'from' and 'to' together}}
  %0 = moe.random %s like %z from 1.0 : tensor<2xi64>, tensor<?x8xf32>
  return
}

// -----

func.func @reversed_range(%s: tensor<2xi64>, %z: tensor<?x8xf32>) {
  // expected-error @below {{expects a finite range, but it is from 2.000000e+00 : f32 to 1.000000e+00}}
  %0 = moe.random %s like %z from 2.0 to 1.0 : tensor<2xi64>, tensor<?x8xf32>
  return
}

// -----

func.func @bounded_gumbel(%s: tensor<2xi64>, %z: tensor<?x8xf32>) {
  // expected-error @below {{has 'from' and 'to', but Gumbel noise has no bounds}}
  %0 = moe.random gumbel %s like %z from 0.0 to 1.0 : tensor<2xi64>, tensor<?x8xf32>
  return
}

// -----

func.func @negative_tolerance(%z: tensor<?x8xf32>) {
  // expected-error @below {{expects a finite 'tolerance' of at least 0, but got -1.0}}
  %0:2 = moe.sinkhorn %z tolerance -1.0 : tensor<?x8xf32>
  return
}

// -----

func.func @endless_sinkhorn(%z: tensor<?x8xf32>) {
  // expected-error @below {{expects 'max_passes' from 1 to 10000, but got 10001}}
  %0:2 = moe.sinkhorn %z max_passes 10001 : tensor<?x8xf32>
  return
}
