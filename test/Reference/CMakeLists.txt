# Only a library's files can share the precompiled header.
moe_add_library(MoEReferenceTests CheckTest.cpp GateTest.cpp RunTest.cpp
  LINK MoEReference GTest::gmock)
add_executable(moe-reference-tests $<TARGET_OBJECTS:MoEReferenceTests>)
target_link_libraries(moe-reference-tests PRIVATE
  MoEReference MoEUpstream GTest::gmock_main)
add_test(NAME reference COMMAND moe-reference-tests)
