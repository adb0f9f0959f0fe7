"""The parts of the network, from single layers to residual blocks and heads."""
