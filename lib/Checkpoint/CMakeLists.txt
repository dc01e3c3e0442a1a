moe_add_library(MoECheckpoint
  Checkpoint.cpp
  DType.cpp
  Files.cpp
  Safetensors.cpp)
