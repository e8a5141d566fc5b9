add_executable(protocol_test calls.cc faults.cc group.cc main.cc routing.cc sequences.cc)
target_link_libraries(protocol_test PRIVATE jax_ep_core)
# So that a report has line numbers.
target_compile_options(jax_ep_core PUBLIC -g1)

# Bazel's test. It is built here too, since CI does not run Bazel.
add_executable(round_trip_test round_trip.cc)
target_link_libraries(round_trip_test PRIVATE jax_ep_core)
