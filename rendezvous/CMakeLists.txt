hvd_add_layer(rendezvous/health USES hvd_net)
hvd_add_layer(rendezvous/timeline USES hvd_net PRIVATE nlohmann_json::nlohmann_json)
hvd_add_layer(rendezvous USES hvd_rendezvous_health hvd_rendezvous_timeline)
