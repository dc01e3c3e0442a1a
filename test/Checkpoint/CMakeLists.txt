add_executable(moe-checkpoint-tests CheckpointTest.cpp DTypeTest.cpp)
target_link_libraries(moe-checkpoint-tests PRIVATE
  MoECheckpoint MoEUpstream GTest::gmock_main)
add_test(NAME checkpoint COMMAND moe-checkpoint-tests)
