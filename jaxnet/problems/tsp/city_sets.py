"""The standard city sets of the Hopfield network literature, with unrounded Euclidean distances."""

import numpy as np

from jaxnet.problems.tsp.problem import TSP

# fmt: off
_CITIES_8 = (
    (2, 6), (2, 4), (1, 3), (4, 6), (5, 5), (4, 4), (6, 4), (3, 2),
)
_CITIES_10 = (
    (0.4, 0.4439), (0.2439, 0.1463), (0.1707, 0.2293), (0.2293, 0.761), (0.5171, 0.9414),
    (0.8732, 0.6536), (0.6878, 0.5219), (0.8488, 0.3609), (0.6683, 0.2536), (0.6195, 0.2634),
)
_CITIES_30 = (
    (0.41, 0.94), (0.37, 0.84), (0.54, 0.67), (0.25, 0.62), (0.07, 0.64), (0.02, 0.99), (0.68, 0.58), (0.71, 0.44),
    (0.54, 0.62), (0.83, 0.69), (0.64, 0.6), (0.18, 0.54), (0.22, 0.6), (0.83, 0.46), (0.91, 0.38), (0.25, 0.38),
    (0.24, 0.42), (0.58, 0.69), (0.71, 0.71), (0.74, 0.78), (0.87, 0.76), (0.18, 0.4), (0.13, 0.4), (0.82, 0.07),
    (0.62, 0.32), (0.58, 0.35), (0.45, 0.21), (0.41, 0.26), (0.44, 0.35), (0.04, 0.5),
)
# fmt: on

CITY_SETS = {"cities8": _CITIES_8, "hopfield10": _CITIES_10, "cities20": _CITIES_30[:20], "hopfield30": _CITIES_30}


def build_city_set(name: str) -> TSP:
    return TSP.from_coordinates(np.array(CITY_SETS[name]), name=name)
