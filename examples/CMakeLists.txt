foreach(name run_layer train)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE moe-runtime)
endforeach()
