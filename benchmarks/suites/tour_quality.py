"""The quality of the tours from the Potts network and from the published networks."""

import statistics
from collections.abc import Iterator

import jaxnet as jn
from benchmarks.harness.config import Config, Row
from benchmarks.problems.public_instances import list_instances

_OPTIMAL_LENGTHS = {"cities8": 14.714777, "hopfield10": 2.690671, "cities20": 3.157476, "hopfield30": 4.237406}


def measure_potts_gaps(config: Config) -> Iterator[Row]:
    """Run `potts` for 10 s, with no local search, on each symmetric TSPLIB instance of 48 to 105 cities."""
    gaps = []
    for path, metadata in list_instances(config, "tsplib/optima.csv"):
        if not config.is_quick and not (metadata["type"] == "TSP" and 48 <= int(metadata["n"]) <= 105):
            continue
        optimum = int(metadata["optimum"])
        result = jn.solve(jn.load(path), "potts", time_limit=0.1 if config.is_quick else 10, target=optimum)
        gaps.append(100 * (result.value / optimum - 1))
        yield {
            "instance": metadata["name"],
            "length": result.value,
            "gap %": gaps[-1],
            "origin": result.origin,
            "seconds": result.seconds,
        }
    yield {"instance": "mean", "gap %": statistics.mean(gaps)}


def measure_success_rates(config: Config) -> Iterator[Row]:
    """Count the valid and optimal tours in 1000 float32 restarts of the published presets on the built-in TSPs."""
    # (preset, instance, update order)
    cases = [("hopfield_tank_tsp", "hopfield10", "synchronous"), ("improved_hopfield_tsp", "cities8", "synchronous")]
    for preset in ("slf_tsp", "chen_aihara_tsp"):
        cases += [(preset, "hopfield10", update) for update in ("block", "serial")]
        cases += [(preset, instance, "synchronous") for instance in ("hopfield10", "cities20", "hopfield30")]
    for preset, instance, update in sorted(cases)[: 1 if config.is_quick else None]:
        restarts, optimum = 16 if config.is_quick else 1000, _OPTIMAL_LENGTHS[instance]
        result = jn.solve(jn.load(instance), preset, restarts=restarts, update=update, scale=1, reference=optimum)
        yield {
            "network": preset,
            "cities": instance,
            "update": update,
            "% valid": 100 * result.valid_rate,
            "% optimal": 100 * result.success_rate,
            "% saw the optimum": 100 * float((result.best_values < optimum + 1e-4).mean()),
            "seconds": result.seconds,
        }
