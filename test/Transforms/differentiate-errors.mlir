// RUN: moe-opt %s --moe-differentiate --split-input-file --verify-diagnostics

func.func @no_rule(%x: tensor<4xf32>) -> tensor<8xf32> {
  // expected-error @+1 {{'tensor.concat' op has no rule of differentiation, but a gradient passes through it}}
  %y = tensor.concat dim(0) %x, %x : (tensor<4xf32>, tensor<4xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

func.func @no_rule_is_needed_behind_detach(%x: tensor<4xf32>) -> tensor<8xf32> {
  %fixed = moe.detach %x : tensor<4xf32>
  %y = tensor.concat dim(0) %fixed, %fixed : (tensor<4xf32>, tensor<4xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

func.func @no_scalar_rule(%x: tensor<4xf32>, %z: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @+1 {{'arith.remf' op has no rule of differentiation}}
  %y = arith.remf %x, %z : tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

func.func @through_the_bits(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = linalg.map ins(%x : tensor<4xf32>) outs(%x : tensor<4xf32>) (%a: f32, %out: f32) {
    %mask = arith.constant -65536 : i32
    %bits = arith.bitcast %a : f32 to i32
    %high = arith.andi %bits, %mask : i32
    // expected-error @+1 {{'arith.bitcast' op has no rule of differentiation}}
    %cut = arith.bitcast %high : i32 to f32
    linalg.yield %cut : f32
  }
  return %y : tensor<4xf32>
}

// -----

func.func @product(%x: tensor<4xf32>, %one: tensor<f32>) -> tensor<f32> {
  // expected-error @+1 {{a reduction that is not a sum, a maximum or a minimum}}
  %y = linalg.reduce { arith.mulf } ins(%x : tensor<4xf32>) outs(%one : tensor<f32>) dimensions = [0]
  return %y : tensor<f32>
}

// -----

func.func @running_total(%x: tensor<4xf32>, %start: tensor<f32>) -> tensor<f32> {
  // expected-error @+1 {{a reduction whose terms depend on a running total}}
  %y = linalg.reduce ins(%x : tensor<4xf32>) outs(%start : tensor<f32>) dimensions = [0]
    (%a: f32, %most: f32) {
      %grown = arith.mulf %a, %most : f32
      %next = arith.maximumf %grown, %most : f32
      linalg.yield %next : f32
    }
  return %y : tensor<f32>
}

// -----

func.func @convolution(%x: tensor<6xf32>, %w: tensor<3xf32>, %z: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @+1 {{for the indexing map affine_map<(d0, d1) -> (d0 + d1)>, which is not a projection}}
  %y = linalg.conv_1d ins(%x, %w : tensor<6xf32>, tensor<3xf32>) outs(%z : tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

func.func @lookup_in_a_branch(%x: tensor<4xf32>, %at: tensor<2xi32>) -> tensor<2xf32> {
  %empty = tensor.empty() : tensor<2xf32>
  %y = linalg.map ins(%at : tensor<2xi32>) outs(%empty : tensor<2xf32>) (%i: i32, %out: f32) {
    %c0 = arith.constant 0 : i32
    %zero = arith.constant 0.0 : f32
    %present = arith.cmpi sge, %i, %c0 : i32
    // expected-error @+1 {{for a branch that reads 'tensor<4xf32>'}}
    %element = scf.if %present -> f32 {
      %index = arith.index_cast %i : i32 to index
      %found = tensor.extract %x[%index] : tensor<4xf32>
      scf.yield %found : f32
    } else {
      scf.yield %zero : f32
    }
    linalg.yield %element : f32
  }
  return %y : tensor<2xf32>
}

// -----

func.func @some_rows(%x: tensor<?x4xf32>) -> tensor<2x4xf32> {
  %c0 = arith.constant 0 : index
  %rows = tensor.dim %x, %c0 : tensor<?x4xf32>
  // expected-error @+1 {{unless its offsets and strides are constant}}
  %y = tensor.extract_slice %x[%rows, 0] [2, 4] [1, 1] : tensor<?x4xf32> to tensor<2x4xf32>
  return %y : tensor<2x4xf32>
}

// -----

func.func @foreign_sources(%x: tensor<?x4xf32>, %sources: tensor<?xi32>) -> tensor<?x4xf32> {
  // expected-error @+1 {{unless its sources come from a moe.route of 2 choices}}
  %rows = moe.gather %x at %sources k 2 : tensor<?x4xf32>, tensor<?xi32>
  return %rows : tensor<?x4xf32>
}

// -----

func.func @effect(%x: tensor<?x4xf32>, %holds: i1) -> tensor<?x4xf32> {
  // expected-error @+1 {{has effects, so its function cannot be differentiated}}
  cf.assert %holds, "it does not hold"
  return %x : tensor<?x4xf32>
}

// -----

// expected-error @+1 {{the name 'grad.y' would stand for two tensors}}
func.func @clash(%x: tensor<4xf32> {moe.name = "grad.y"}) -> (tensor<4xf32> {moe.name = "y"}) {
  return %x : tensor<4xf32>
}

// -----

// expected-error @+1 {{the name 'f_backward' is taken}}
func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
  return %x : tensor<4xf32>
}
func.func @f_backward(%x: tensor<4xf32>) -> tensor<4xf32> {
  return %x : tensor<4xf32>
}

// -----

func.func @through_a_tensor_of_bits(%x: tensor<3xf32>) -> tensor<3xf32> {
  %mask = arith.constant dense<-65536> : tensor<3xi32>
  %bits = arith.bitcast %x : tensor<3xf32> to tensor<3xi32>
  %high = arith.andi %bits, %mask : tensor<3xi32>
  // expected-error @+1 {{'arith.bitcast' op has no rule of differentiation}}
  %y = arith.bitcast %high : tensor<3xi32> to tensor<3xf32>
  return %y : tensor<3xf32>
}

// -----

func.func @indices_can_be_saved(%x: tensor<4xf32>, %at: tensor<2x3xindex>, %none: tensor<2xindex>)
    -> tensor<2xf32> {
  %last = linalg.reduce { arith.maxsi } ins(%at : tensor<2x3xindex>) outs(%none : tensor<2xindex>) dimensions = [1]
  %empty = tensor.empty() : tensor<2xf32>
  %y = linalg.map ins(%last : tensor<2xindex>) outs(%empty : tensor<2xf32>) (%i: index, %out: f32) {
    %found = tensor.extract %x[%i] : tensor<4xf32>
    linalg.yield %found : f32
  }
  return %y : tensor<2xf32>
}
