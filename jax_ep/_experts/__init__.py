"""One rank's experts: the grouped matmul, the activation and the network made of them."""
