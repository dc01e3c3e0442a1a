// RUN: moe-opt %s --split-input-file --verify-diagnostics

func.func @fixed_size_of_dynamic_rows(%rows: tensor<?x5xf32>) {
  // expected-error @below {{without 'counts' expects a static multiple of 2 rows, but 'rows' is 'tensor<?x5xf32>'}}
  %0 = moe.all_to_all %rows ranks 2 : tensor<?x5xf32>
  return
}

// -----

func.func @size_on_the_way_out(%rows: tensor<?x5xf32>, %counts: tensor<4xi32>, %size: index) {
  // expected-error @below {{takes a 'size' only with 'back' and 'counts'}}
  %0:2 = moe.all_to_all %rows, %counts size %size ranks 2 : tensor<?x5xf32>, tensor<4xi32>
  return
}

// -----

// expected-error @below {{expects 'tensor' from 1 to 64, but got 65}}
module attributes {moe.grid = #moe.grid<expert = 1024, tensor = 65>} {}

// -----

// expected-error @below {{expects 'moe.grid' to be a #moe.grid, but got 4 : i64}}
module attributes {moe.grid = 4} {}

// -----

// expected-error @below {{expects 'groups' from 1 to 16, but got 17}}
func.func private @too_many_parts() attributes {moe.pipeline = #moe.pipeline<chunks = 16, groups = 17>}

// -----

// expected-error @below {{expects 'streams' from 1 to 2, but got 3}}
func.func private @too_many_streams() attributes {moe.pipeline = #moe.pipeline<streams = 3>}

// -----

// expected-error @below {{cannot cut that axis of a tensor of the kind 'tokens'}}
func.func private @cut_tokens(tensor<?x8xf32> {moe.placement = #moe.placement<tokens, tensor_axis = 1>})

// -----

// expected-error @below {{cannot place 'tensor<4x8xf32>' as #moe.placement<whole, expert_axis = 2>}}
func.func private @no_such_axis(tensor<4x8xf32> {moe.placement = #moe.placement<whole, expert_axis = 2>})

// -----

// expected-error @below {{cannot place 'tensor<3xi64>' as #moe.placement<seed>}}
func.func private @no_seed() -> (tensor<3xi64> {moe.placement = #moe.placement<seed>})

// -----

// expected-error @below {{expects 'moe.max_rows' to be an i64 that is not negative, but got -1 : i64}}
func.func private @negative_limit(tensor<?x8xf32> {moe.max_rows = -1})
