"""The network and problem protocols, time stepping, and the array helpers that all higher layers share."""
