moe_add_library(MoEProgramOptions GradientOptions.cpp ProgramOptions.cpp LINK MoEDriver)

moe_add_tool(moe-compile compileMain moe-compile.cpp LINK MoEProgramOptions)
