moe_add_library(MoECompiler
  Registration.cpp
  LINK MoETransforms)
