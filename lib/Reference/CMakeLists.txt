moe_add_library(MoEReference
  Check.cpp
  Compare.cpp
  Lower.cpp
  Run.cpp
  LINK MoETransforms)
