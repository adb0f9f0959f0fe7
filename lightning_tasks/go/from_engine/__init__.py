"""A trainable network from a model file of KataGo's engine."""
