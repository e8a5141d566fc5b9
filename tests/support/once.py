"""The tests that CI runs on the oldest JAX only, as patterns of their ids.

They are slow, and what they ask of JAX is asked by other tests that run on the newest too.
"""

import re

PATTERN = re.compile(
    "|".join(
        [
            # C++ alone.
            r"test_protocol\.py",
            # The same programs at other sizes, where the xla backend has most to compile.
            r"ShapesTest_xla_mesh::test_(model|sizes)",
            r"Fp8Test_xla_mesh::test_(cast|rows_wider_than_the_heap)",
            r"MemoryTest_xla_mesh::test_ten_thousand_steps",
            # Further jobs of several processes, or further runs of one command.
            r"test_processes\.py::test_(a_short_soak|the_contract_holds|each_survivor.*True)",
            r"test_launch\.py::test_(the_first_failure|a_signal|a_failure_on_one_host)",
            r"test_doctor\.py::test_(one_command|a_job_on_uneven_nodes)",
            r"test_bench\.py::test_(default_run|under_the_launcher)",
            r"test_train_moe\.py::test_two_processes",
            r"test_granite\.py::test_only_the_continuation",
        ]
    )
)
