// RUN: moe-opt %s --moe-partition="expert-parallel=2 fixed-tokens=8" --split-input-file --verify-diagnostics

func.func @rows_are_returned(
    %x: tensor<?x4xf32>, %ids: tensor<?x3xi32>, %w: tensor<6x4x4xf32>) -> tensor<?x4xf32> {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 6 : tensor<?x4xf32>, tensor<?x3xi32>
  %out = moe.expert_matmul %rows, %w groups %counts : tensor<?x4xf32>, tensor<6x4x4xf32>
  // expected-error @+1 {{cannot put the experts on several ranks: the function returns the dispatched rows}}
  return %out : tensor<?x4xf32>
}

// -----

func.func @reduction_across_rows(
    %x: tensor<?x4xf32>, %ids: tensor<?x3xi32>, %w: tensor<6x4x4xf32>) -> tensor<?x4xf32> {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 6 : tensor<?x4xf32>, tensor<?x3xi32>
  %out = moe.expert_matmul %rows, %w groups %counts : tensor<?x4xf32>, tensor<6x4x4xf32>
  // expected-error @+1 {{'linalg.generic' reduces across the dispatched rows}}
  %shares = linalg.softmax dimension(0) ins(%out : tensor<?x4xf32>) outs(%out : tensor<?x4xf32>)
      -> tensor<?x4xf32>
  %y = moe.combine %shares at %slots : tensor<?x4xf32>, tensor<?x3xi32>
  return %y : tensor<?x4xf32>
}

// -----

func.func @position_of_a_row(
    %x: tensor<?x4xf32>, %ids: tensor<?x3xi32>, %w: tensor<6x4x4xf32>) -> tensor<?x4xf32> {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 6 : tensor<?x4xf32>, tensor<?x3xi32>
  %out = moe.expert_matmul %rows, %w groups %counts : tensor<?x4xf32>, tensor<6x4x4xf32>
  // expected-error @+1 {{'linalg.generic' depends on its position among the dispatched rows}}
  %scaled = linalg.map ins(%out : tensor<?x4xf32>) outs(%out : tensor<?x4xf32>) (%in: f32, %old: f32) {
    %row = linalg.index 0 : index
    %number = arith.index_cast %row : index to i32
    %factor = arith.sitofp %number : i32 to f32
    %product = arith.mulf %in, %factor : f32
    linalg.yield %product : f32
  }
  %y = moe.combine %scaled at %slots : tensor<?x4xf32>, tensor<?x3xi32>
  return %y : tensor<?x4xf32>
}

// -----

func.func @rows_from_the_caller(
    %x: tensor<?x4xf32>, %ids: tensor<?x3xi32>, %w: tensor<6x4x4xf32>,
    // expected-error @+1 {{the argument 'arg3' has a row for each dispatched row}}
    %more: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 6 : tensor<?x4xf32>, tensor<?x3xi32>
  %out = moe.expert_matmul %rows, %w groups %counts : tensor<?x4xf32>, tensor<6x4x4xf32>
  %sum = arith.addf %out, %more : tensor<?x4xf32>
  %y = moe.combine %sum at %slots : tensor<?x4xf32>, tensor<?x3xi32>
  return %y : tensor<?x4xf32>
}

// -----

func.func @counts_from_the_caller(
    %x: tensor<?x4xf32>, %counts: tensor<6xi32>, %w: tensor<6x4x4xf32>) -> tensor<?x4xf32> {
  // expected-error @+1 {{their counts do not come from a moe.dispatch}}
  %y = moe.expert_matmul %x, %w groups %counts : tensor<?x4xf32>, tensor<6x4x4xf32>
  return %y : tensor<?x4xf32>
}

// -----

func.func @slots_from_the_caller(
    %x: tensor<?x4xf32>, %ids: tensor<?x3xi32>, %w: tensor<6x4x4xf32>) -> tensor<?x4xf32> {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 6 : tensor<?x4xf32>, tensor<?x3xi32>
  %out = moe.expert_matmul %rows, %w groups %counts : tensor<?x4xf32>, tensor<6x4x4xf32>
  // expected-error @+1 {{'moe.combine' does not follow the experts' route}}
  %y = moe.combine %out at %ids : tensor<?x4xf32>, tensor<?x3xi32>
  return %y : tensor<?x4xf32>
}

// -----

func.func @statistic_of_a_shard(
    %x: tensor<?x4xf32>, %ids: tensor<?x3xi32>, %w: tensor<6x4x4xf32>) -> tensor<?x4xf32> {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 6 : tensor<?x4xf32>, tensor<?x3xi32>
  %out = moe.expert_matmul %rows, %w groups %counts : tensor<?x4xf32>, tensor<6x4x4xf32>
  %zeros = arith.constant dense<0.0> : tensor<4xf32>
  %totals = linalg.reduce { arith.addf } ins(%x : tensor<?x4xf32>) outs(%zeros : tensor<4xf32>)
      dimensions = [0]
  // expected-error @+1 {{reads a 'tensor<4xf32>' that depends on the tokens, but was not dispatched}}
  %spread = linalg.broadcast ins(%totals : tensor<4xf32>) outs(%out : tensor<?x4xf32>) dimensions = [0]
  %sum = arith.addf %out, %spread : tensor<?x4xf32>
  %y = moe.combine %sum at %slots : tensor<?x4xf32>, tensor<?x3xi32>
  return %y : tensor<?x4xf32>
}

// -----

func.func @reduction_across_experts(
    %x: tensor<?x4xf32>, %ids: tensor<?x3xi32>, %w: tensor<6x4x4xf32>) -> tensor<?x4xf32> {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 6 : tensor<?x4xf32>, tensor<?x3xi32>
  // expected-error @+1 {{'linalg.generic' reduces across the experts}}
  %shares = linalg.softmax dimension(0) ins(%w : tensor<6x4x4xf32>) outs(%w : tensor<6x4x4xf32>)
      -> tensor<6x4x4xf32>
  %out = moe.expert_matmul %rows, %shares groups %counts : tensor<?x4xf32>, tensor<6x4x4xf32>
  %y = moe.combine %out at %slots : tensor<?x4xf32>, tensor<?x3xi32>
  return %y : tensor<?x4xf32>
}

// -----

func.func @constant_for_each_expert(
    %x: tensor<?x4xf32>, %ids: tensor<?x3xi32>, %w: tensor<6x4x4xf32>) -> tensor<?x4xf32> {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 6 : tensor<?x4xf32>, tensor<?x3xi32>
  // expected-error @+1 {{a constant has different values for the experts}}
  %scales = arith.constant dense<[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]> : tensor<6xf32>
  %spread = linalg.broadcast ins(%scales : tensor<6xf32>) outs(%w : tensor<6x4x4xf32>) dimensions = [1, 2]
  %out = moe.expert_matmul %rows, %spread groups %counts : tensor<?x4xf32>, tensor<6x4x4xf32>
  %y = moe.combine %out at %slots : tensor<?x4xf32>, tensor<?x3xi32>
  return %y : tensor<?x4xf32>
}

// -----

func.func @two_layers_in_one_tensor(
    %x: tensor<?x4xf32>, %ids: tensor<?x3xi32>,
    // expected-error @+1 {{no axis of 'tensor<12x4x4xf32>' runs through the experts once}}
    %both: tensor<12x4x4xf32>) -> tensor<?x4xf32> {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 6 : tensor<?x4xf32>, tensor<?x3xi32>
  %w = tensor.extract_slice %both[6, 0, 0] [6, 4, 4] [1, 1, 1] : tensor<12x4x4xf32> to tensor<6x4x4xf32>
  %out = moe.expert_matmul %rows, %w groups %counts : tensor<?x4xf32>, tensor<6x4x4xf32>
  %y = moe.combine %out at %slots : tensor<?x4xf32>, tensor<?x3xi32>
  return %y : tensor<?x4xf32>
}

// -----

func.func @odd_experts(
    %x: tensor<?x4xf32>, %ids: tensor<?x3xi32>, %w: tensor<5x4x4xf32>) -> tensor<?x4xf32> {
  // expected-error @+1 {{cannot spread 5 experts evenly over 2 ranks}}
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 5 : tensor<?x4xf32>, tensor<?x3xi32>
  %out = moe.expert_matmul %rows, %w groups %counts : tensor<?x4xf32>, tensor<5x4x4xf32>
  %y = moe.combine %out at %slots : tensor<?x4xf32>, tensor<?x3xi32>
  return %y : tensor<?x4xf32>
}

// -----

func.func @too_many_static_tokens(
    %x: tensor<9x4xf32>, %ids: tensor<9x3xi32>, %w: tensor<6x4x4xf32>) -> tensor<9x4xf32> {
  // expected-error @+1 {{cannot send 9 tokens in an exchange of 8}}
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 6 : tensor<9x4xf32>, tensor<9x3xi32>
  %out = moe.expert_matmul %rows, %w groups %counts : tensor<27x4xf32>, tensor<6x4x4xf32>
  %y = moe.combine %out at %slots : tensor<27x4xf32>, tensor<9x3xi32>
  return %y : tensor<9x4xf32>
}

// -----

func.func @constant_seed(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %seed = arith.constant dense<[7, 0]> : tensor<2xi64>
  // expected-error @+1 {{each shard would draw the same noise, as its seed is not an argument}}
  %noise = moe.random %seed like %x : tensor<2xi64>, tensor<?x4xf32>
  return %noise : tensor<?x4xf32>
}

// -----

func.func @experts_in_a_branch(
    %x: tensor<?x4xf32>, %ids: tensor<?x3xi32>, %w: tensor<6x4x4xf32>, %on: i1) -> tensor<?x4xf32> {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 6 : tensor<?x4xf32>, tensor<?x3xi32>
  %out = scf.if %on -> tensor<?x4xf32> {
    // expected-error @+1 {{they are inside 'scf.if'}}
    %product = moe.expert_matmul %rows, %w groups %counts : tensor<?x4xf32>, tensor<6x4x4xf32>
    scf.yield %product : tensor<?x4xf32>
  } else {
    scf.yield %rows : tensor<?x4xf32>
  }
  %y = moe.combine %out at %slots : tensor<?x4xf32>, tensor<?x3xi32>
  return %y : tensor<?x4xf32>
}

// -----

func.func @rows_as_columns(%x: tensor<5x4xf32>, %ids: tensor<5x1xi32>, %w: tensor<6x4x4xf32>)
    -> tensor<5x4xf32> {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 6 : tensor<5x4xf32>, tensor<5x1xi32>
  %init = tensor.empty() : tensor<4x5xf32>
  %columns = linalg.transpose ins(%rows : tensor<5x4xf32>) outs(%init : tensor<4x5xf32>) permutation = [1, 0]
  // expected-error @+1 {{the dispatched rows are not the rows of 'tensor<4x5xf32>'}}
  %bounded = math.tanh %columns : tensor<4x5xf32>
  %again = linalg.transpose ins(%bounded : tensor<4x5xf32>) outs(%rows : tensor<5x4xf32>) permutation = [1, 0]
  %out = moe.expert_matmul %again, %w groups %counts : tensor<5x4xf32>, tensor<6x4x4xf32>
  %y = moe.combine %out at %slots : tensor<5x4xf32>, tensor<5x1xi32>
  return %y : tensor<5x4xf32>
}

// -----

func.func @rows_as_tokens(%x: tensor<?x4xf32>, %ids: tensor<?x1xi32>, %w: tensor<6x4x4xf32>)
    -> tensor<?x4xf32> {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 6 : tensor<?x4xf32>, tensor<?x1xi32>
  %out = moe.expert_matmul %rows, %w groups %counts : tensor<?x4xf32>, tensor<6x4x4xf32>
  // expected-error @+1 {{dispatched rows are routed again}}
  %again, %same_counts, %same_slots = moe.dispatch %out by %ids experts 6 : tensor<?x4xf32>, tensor<?x1xi32>
  %y = moe.combine %again at %slots : tensor<?x4xf32>, tensor<?x1xi32>
  return %y : tensor<?x4xf32>
}

// -----

// expected-error @+1 {{cannot be partitioned with several blocks}}
func.func @loop(%x: tensor<4xf32>, %again: i1) -> tensor<4xf32> {
  cf.br ^body(%x : tensor<4xf32>)
^body(%old: tensor<4xf32>):
  %new = math.tanh %old : tensor<4xf32>
  cf.cond_br %again, ^body(%new : tensor<4xf32>), ^end
^end:
  return %new : tensor<4xf32>
}
