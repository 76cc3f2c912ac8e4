"""One switch for many machines, over NATS JetStream. A client of each machine's own control plane."""
