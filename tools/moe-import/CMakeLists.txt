moe_add_tool(moe-import importMain moe-import.cpp LINK MoEImport)
