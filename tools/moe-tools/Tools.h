// What a packaged libmoe-compiler adds to the C API.

#ifndef MOE_TOOLS_TOOLS_TOOLS_H
#define MOE_TOOLS_TOOLS_TOOLS_H

/// The `main` of the tool that `argv[0]` names.
extern "C" int moeRunTool(int argc, char **argv);

#endif // MOE_TOOLS_TOOLS_TOOLS_H
