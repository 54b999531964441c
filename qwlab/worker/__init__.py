"""The side that holds the tensors. It takes a Step and gives back a Result."""
