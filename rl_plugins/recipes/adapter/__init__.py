"""The TorchRL adapter. It collects, stores and logs for a recipe, and holds no step of an algorithm."""
