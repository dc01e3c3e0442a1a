// One program for all tools. Its name says which to be.

#include "Tools.h"

int main(int argc, char **argv) { return moeRunTool(argc, argv); }
