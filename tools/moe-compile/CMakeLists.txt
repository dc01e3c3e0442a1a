moe_add_library(MoEIRFile CompileOptions.cpp GradientOptions.cpp IRFile.cpp ProgramOptions.cpp
  LINK MoECheckpoint MoECompiler moe-runtime)

moe_add_tool(moe-compile compileMain moe-compile.cpp LINK MoEIRFile)
