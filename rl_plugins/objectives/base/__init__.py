"""What all losses share: TorchRL's contract, networks, value estimators and time."""
