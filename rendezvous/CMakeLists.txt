hvd_add_layer(rendezvous/health USES hvd_net)
hvd_add_layer(rendezvous USES hvd_rendezvous_health)
