moe_add_tool(moe-run runMain
  Assembly.cpp
  Benchmark.cpp
  Binder.cpp
  Bindings.cpp
  CacheFlusher.cpp
  Check.cpp
  Execution.cpp
  ExpertLoad.cpp
  Host.cpp
  Layer.cpp
  Loader.cpp
  RandomValues.cpp
  Results.cpp
  Roles.cpp
  ShardCheck.cpp
  Slice.cpp
  Step.cpp
  Team.cpp
  Tensor.cpp
  Timeline.cpp
  Timer.cpp
  Tune.cpp
  Tuner.cpp
  moe-run.cpp
  LINK MoEProgramOptions MoEReference moe-runtime)
