moe_add_library(MoEDialect
  Canonicalize.cpp
  GateOp.cpp
  GradientOps.cpp
  LayerOps.cpp
  MoEDialect.cpp
  PrimitiveOps.cpp
  StageOps.cpp)
