"""LoRAs that stay beside the weights, so that each request of a batch can choose its own."""
