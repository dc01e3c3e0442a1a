moe_add_tool(moe-opt optMain moe-opt.cpp LINK MoECompiler)
