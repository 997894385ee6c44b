hvd_add_tests(common hvd_common)
