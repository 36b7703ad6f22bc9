"""`accelerate(model, loss=True)`: a language model's output layer and its loss, as one call."""
