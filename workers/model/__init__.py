"""This package holds the model's mathematics and the loading of its weights.

The model and its layers are plain classes, not `torch.nn.Module`s, since `Weights` owns all tensors. Calling one runs
its `forward`, with no hooks in between.
"""
