hvd_add_tests(net hvd_net)
