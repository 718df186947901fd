"""The execution plan, the executor and the device loop, which `solve`, `study`, `tune` and the analyses share."""
