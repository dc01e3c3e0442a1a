moe_add_library(MoEIRFile IRFile.cpp LINK MoECheckpoint MoECompiler)

moe_add_tool(moe-compile compileMain moe-compile.cpp LINK MoEIRFile)
