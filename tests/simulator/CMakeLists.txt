add_executable(engine_tests engines_test.cpp)
target_link_libraries(engine_tests PRIVATE lockstep_simulator_engines GTest::gmock_main)
lockstep_include_root(engine_tests ops)
add_dependencies(lockstep_tests engine_tests lockstep-simulate)
lockstep_gpu_test(simulator.engines engine_tests)

lockstep_test_program(planted planted.cpp)
lockstep_test_program(both_forms both_forms.cpp)
