moe_add_library(MoECompiler
  Compiler.cpp
  Link.cpp
  Registration.cpp
  LINK MoECodegen lldELF lldCommon)
