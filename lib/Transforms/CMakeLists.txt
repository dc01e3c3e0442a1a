moe_add_library(MoETransforms
  Pipeline.cpp
  LINK MoEDialect)
