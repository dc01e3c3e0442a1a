moe_add_library(MoEImport
  Config.cpp
  Emit.cpp
  Families.cpp
  Import.cpp
  Layer.cpp
  LayerBuilder.cpp
  Print.cpp
  Weights.cpp
  LINK MoECheckpoint MoEDialect)
