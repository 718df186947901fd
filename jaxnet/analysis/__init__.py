"""Dynamical analyses of any network: trajectories, Lyapunov exponents, bifurcations, equilibria and basins."""
