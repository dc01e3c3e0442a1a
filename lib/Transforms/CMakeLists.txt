moe_add_library(MoETransforms
  ConvertToLinalg.cpp
  Decompose.cpp
  DecomposeGate.cpp
  Generics.cpp
  Pipeline.cpp
  LINK MoEDialect)
