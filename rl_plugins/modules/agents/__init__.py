"""Each way of acting, written once on tensors, and the adapter that makes one a TorchRL policy."""
