// RUN: moe-opt %s --split-input-file --verify-diagnostics

func.func @no_choices(%z: tensor<?x8xf32>) {
  // expected-error @below {{expects 'top_k' from 1 to 8, but got 0}}
  %0:2 = moe.gate %z top_k 0 : tensor<?x8xf32>
  return
}

// -----

func.func @more_choices_than_experts(%z: tensor<?x8xf32>) {
  // expected-error @below {{expects 'top_k' from 1 to 8, but got 9}}
  %0:2 = moe.gate %z top_k 9 : tensor<?x8xf32>
  return
}

// -----

func.func @no_experts(%z: tensor<?x0xf32>) {
  // expected-error @below {{expects a static number of experts from 1 to 65536, but 'logits' is 'tensor<?x0xf32>'}}
  %0:2 = moe.gate %z top_k 1 : tensor<?x0xf32>
  return
}

// -----

func.func @dynamic_experts(%z: tensor<4x?xf32>) {
  // expected-error @below {{expects a static number of experts}}
  %0:2 = moe.gate %z top_k 1 : tensor<4x?xf32>
  return
}

// -----

func.func @too_many_experts(%z: tensor<?x65537xf32>) {
  // expected-error @below {{but 'logits' is 'tensor<?x65537xf32>'}}
  %0:2 = moe.gate %z top_k 1 : tensor<?x65537xf32>
  return
}

// -----

func.func @batched_logits(%z: tensor<2x4x8xf32>) {
  // expected-error @below {{expects 'logits' to be a 2-D tensor, but got 'tensor<2x4x8xf32>'}}
  %0:2 = moe.gate %z top_k 1 : tensor<2x4x8xf32>
  return
}

// -----

func.func @unranked_logits(%z: tensor<*xf32>) {
  // expected-error @below {{invalid kind of type specified}}
  %0:2 = moe.gate %z top_k 1 : tensor<*xf32>
  return
}

// -----

func.func @integer_logits(%z: tensor<?x8xi32>) {
  // expected-error @below {{must be 2-D tensor of f32, bf16 or f16}}
  %0:2 = moe.gate %z top_k 1 : tensor<?x8xi32>
  return
}

// -----

func.func @groups_alone(%z: tensor<?x8xf32>) {
  // expected-error @below {{expects 'groups' and 'keep' together}}
  %0:2 = moe.gate %z top_k 2 groups 2 : tensor<?x8xf32>
  return
}

// -----

func.func @group_score_alone(%z: tensor<?x8xf32>) {
  // expected-error @below {{has 'group_score' but no 'groups'}}
  %0:2 = moe.gate %z top_k 2 group_score top2 : tensor<?x8xf32>
  return
}

// -----

func.func @uneven_groups(%z: tensor<?x8xf32>) {
  // expected-error @below {{cannot cut 8 experts into 3 equal groups}}
  %0:2 = moe.gate %z top_k 2 groups 3 keep 1 : tensor<?x8xf32>
  return
}

// -----

func.func @no_groups(%z: tensor<?x8xf32>) {
  // expected-error @below {{cannot cut 8 experts into 0 equal groups}}
  %0:2 = moe.gate %z top_k 2 groups 0 keep 1 : tensor<?x8xf32>
  return
}

// -----

func.func @keeps_too_many(%z: tensor<?x8xf32>) {
  // expected-error @below {{expects 'keep' from 1 to 4, but got 5}}
  %0:2 = moe.gate %z top_k 2 groups 4 keep 5 : tensor<?x8xf32>
  return
}

// -----

func.func @keeps_too_few(%z: tensor<?x8xf32>) {
  // expected-error @below {{chooses 3 experts, but the kept groups hold 2}}
  %0:2 = moe.gate %z top_k 3 groups 4 keep 1 : tensor<?x8xf32>
  return
}

// -----

func.func @best_two_of_one(%z: tensor<?x8xf32>) {
  // expected-error @below {{rates a group by its best two experts, but each of the 8 groups has one}}
  %0:2 = moe.gate %z top_k 2 groups 8 keep 4 group_score top2 : tensor<?x8xf32>
  return
}

// -----

func.func @epsilon_without_sum(%z: tensor<?x8xf32>) {
  // expected-error @below {{has 'epsilon', but renormalizes by 'none' and not by a sum}}
  %0:2 = moe.gate %z top_k 2 epsilon 0.5 : tensor<?x8xf32>
  return
}

// -----

func.func @negative_epsilon(%z: tensor<?x8xf32>) {
  // expected-error @below {{expects a finite 'epsilon' of at least 0, but got -5.0}}
  %0:2 = moe.gate %z top_k 2 renormalize sum epsilon -0.5 : tensor<?x8xf32>
  return
}

// -----

func.func @norm_without_p(%z: tensor<?x8xf32>) {
  // expected-error @below {{expects 'p' and 'renormalize p_norm' together}}
  %0:2 = moe.gate %z top_k 2 renormalize p_norm : tensor<?x8xf32>
  return
}

// -----

func.func @zero_p(%z: tensor<?x8xf32>) {
  // expected-error @below {{expects a finite, positive 'p', but got 0.0}}
  %0:2 = moe.gate %z top_k 2 renormalize p_norm p 0.0 : tensor<?x8xf32>
  return
}

// -----

func.func @infinite_scale(%z: tensor<?x8xf32>) {
  // expected-error @below {{expects a finite 'scale', but got 0x7F800000}}
  %0:2 = moe.gate %z top_k 2 scale 0x7F800000 : tensor<?x8xf32>
  return
}

// -----

func.func @no_capacity(%z: tensor<?x8xf32>) {
  // expected-error @below {{expects 'capacity' from 1 to 2147483647, but got 0}}
  %0:2 = moe.gate %z top_k 2 capacity 0 : tensor<?x8xf32>
  return
}

// -----

func.func @too_many_routes(%z: tensor<1073741824x8xf32>) {
  // expected-error @below {{expects fewer than 2^31 routes}}
  %0:2 = moe.gate %z top_k 2 capacity 1 : tensor<1073741824x8xf32>
  return
}

// -----

func.func @short_bias(%z: tensor<?x8xf32>, %b: tensor<7xf32>) {
  // expected-error @below {{expects the same number of experts, but 'logits' has 8 and 'selection_bias' has 7}}
  %0:2 = moe.gate %z top_k 2 selection_bias(%b : tensor<7xf32>) : tensor<?x8xf32>
  return
}

// -----

func.func @short_scales(%z: tensor<?x8xf32>, %s: tensor<7xf32>) {
  // expected-error @below {{but 'logits' has 8 and 'expert_scale' has 7}}
  %0:2 = moe.gate %z top_k 2 expert_scale(%s : tensor<7xf32>) : tensor<?x8xf32>
  return
}

// -----

func.func @given_ids_with_groups(%z: tensor<?x8xf32>, %i: tensor<?x2xi32>) {
  // expected-error @below {{has 'given_ids', so 'selection_bias' and 'groups' would have no effect}}
  %0:2 = moe.gate %z top_k 2 given_ids(%i : tensor<?x2xi32>) groups 2 keep 1 : tensor<?x8xf32>
  return
}

// -----

func.func @given_too_many_choices(%z: tensor<?x8xf32>, %i: tensor<?x3xi32>) {
  // expected-error @below {{expects the same number of choices, but 'top_k' has 2 and 'given_ids' has 3}}
  %0:2 = moe.gate %z top_k 2 given_ids(%i : tensor<?x3xi32>) : tensor<?x8xf32>
  return
}

// -----

func.func @given_too_many_tokens(%z: tensor<4x8xf32>, %i: tensor<5x2xi32>) {
  // expected-error @below {{expects the same number of tokens, but 'logits' has 4 and 'given_ids' has 5}}
  %0:2 = moe.gate %z top_k 2 given_ids(%i : tensor<5x2xi32>) : tensor<4x8xf32>
  return
}
