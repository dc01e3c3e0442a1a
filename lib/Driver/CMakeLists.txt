moe_add_library(MoEDriver
  CompileOptions.cpp
  IRFile.cpp
  LINK MoECheckpoint MoECompiler moe-runtime)
