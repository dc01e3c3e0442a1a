# Only a library's files can share the precompiled header.
moe_add_library(MoETunerTests TunerTest.cpp LINK moe-run-main GTest::gmock)
target_include_directories(MoETunerTests PRIVATE ${PROJECT_SOURCE_DIR}/tools)
add_executable(TunerTest $<TARGET_OBJECTS:MoETunerTests>)
set_target_properties(TunerTest PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(TunerTest PRIVATE moe-run-main MoEUpstream GTest::gmock_main)

add_test(NAME Tuner COMMAND moe-emulate $<TARGET_FILE:TunerTest> --gtest_filter=-*Faults)
# The emulator fails a command whose kernel has faulted.
add_test(NAME Tuner.Faults COMMAND moe-emulate $<TARGET_FILE:TunerTest> --gtest_filter=*Faults)
set_tests_properties(Tuner.Faults PROPERTIES PASS_REGULAR_EXPRESSION "PASSED  . 1 test")
