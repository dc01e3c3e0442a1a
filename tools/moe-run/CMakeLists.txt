moe_add_tool(moe-run runMain
  Benchmark.cpp
  Bindings.cpp
  CacheFlusher.cpp
  Check.cpp
  Execution.cpp
  Layer.cpp
  Loader.cpp
  RandomValues.cpp
  Results.cpp
  Roles.cpp
  Step.cpp
  Tensor.cpp
  Timer.cpp
  Tune.cpp
  Tuner.cpp
  moe-run.cpp
  LINK MoEIRFile MoEReference moe-runtime)
