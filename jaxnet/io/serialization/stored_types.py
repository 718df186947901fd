"""The stable names under which jaxnet's record classes are saved.

A class is stored under its name in `STORED_TYPES`. A class that `jaxnet` exports may use its exported name instead.
To move or rename a class, edit its keys in `STORED_TYPES`. To rename a field, add it to `STORED_FIELDS`. Never change
a stable name: saved files contain it, and study digests contain its last component.
"""

import importlib
from types import FunctionType

import jaxnet

# {module: {class name: stable name}}
STORED_TYPES: dict[str, dict[str, str]] = {
    "jaxnet.analysis.basins": {"Attractor": "analysis.Attractor"},
    "jaxnet.analysis.classify": {"Behaviour": "analysis.Behaviour"},
    "jaxnet.analysis.equilibria": {"Stability": "analysis.Stability"},
    "jaxnet.core.custom_data": {"CustomData": "core.CustomData"},
    "jaxnet.core.network": {"StateWithOutputs": "core.Neurons"},
    "jaxnet.core.parameters": {"Parameterized": "core.Parametrised"},
    "jaxnet.core.problem": {
        "CustomEncoding": "core.CustomEncoding",
        "Encoding": "core.Encoding",
        "Problem": "core.Problem",
        "ProblemLabel": "core.Label",
    },
    "jaxnet.core.schedules": {"FunctionSchedule": "core.FunctionSchedule", "PowerOfN": "energies.PowerOfN"},
    "jaxnet.energies.quadratic": {"_NeuronShape": "energies._Row"},
    "jaxnet.energies.spins": {"_UnitIntervalSpinEncoding": "energies._OnZeroToOne"},
    "jaxnet.memory.attractors": {"Attractors": "memory.Attractors", "Conditions": "memory.Conditions"},
    "jaxnet.memory.capacity": {"Capacity": "memory.Capacity"},
    "jaxnet.memory.memory": {"Ending": "memory.Ending", "Recall": "memory.Recall"},
    "jaxnet.memory.pattern_codec": {"PatternCodec": "memory.Coding"},
    "jaxnet.networks.activations": {"Activation": "networks.Activation"},
    "jaxnet.networks.augmented_lagrangian": {"LagrangianState": "networks.LagrangianState"},
    "jaxnet.networks.chaotic": {"ExtendedState": "networks.BiasedState"},
    "jaxnet.networks.chaotic_descent": {"DescentState": "networks.DescentState", "Secant": "networks.Secant"},
    "jaxnet.networks.chaotic_flow": {"ChaoticFlow": "networks.ChaoticFlow"},
    "jaxnet.networks.coherent_ising_machine": {
        "PulseState": "networks.PulseState",
        "StiffSpinEncoding": "networks.StiffSpinEncoding",
    },
    "jaxnet.networks.coloring": {"ColorClasses": "networks.Teams"},
    "jaxnet.networks.convex.base": {"ProgramNetwork": "networks.ProgramNetwork", "Verdict": "networks.Verdict"},
    "jaxnet.networks.convex.complex_network": {"ComplexState": "networks.ComplexState"},
    "jaxnet.networks.convex.douglas_rachford": {"SplittingState": "networks.SplitState"},
    "jaxnet.networks.convex.learned_metric": {
        "BestIterate": "learned_metric.Best",
        "ConvergenceStatistics": "learned_metric.Watch",
        "DilationIterate": "learned_metric.Search",
        "LearnedMetricState": "learned_metric.MetricState",
        "MetricEncoding": "learned_metric.Projected",
    },
    "jaxnet.networks.convex.splitting": {
        "ProximalBlock": "splitting.Block",
        "SplittingEncoding": "splitting.Splitting",
        "StackedProgram": "splitting.Stack",
    },
    "jaxnet.networks.discrete_hopfield": {"GroupedSpinEncoding": "networks.Wiring"},
    "jaxnet.networks.fixed_point_bifurcation": {
        "ByteCouplings": "networks.ByteCouplings",
        "FixedPointBifurcation": "networks.FixedPointBifurcation",
    },
    "jaxnet.networks.glauber": {"GlauberNetwork": "networks.GlauberNetwork"},
    "jaxnet.networks.multiplier": {"Assignment": "networks.Assignment", "MultiplierState": "networks.MultiplierState"},
    "jaxnet.networks.metropolis": {
        "MetropolisPoint": "networks.MetropolisPoint",
        "MetropolisState": "networks.MetropolisState",
    },
    "jaxnet.networks.permutation.move": {
        "EdgeExchange": "networks.Exchange",
        "MoveState": "networks.MoveState",
        "Tour": "networks.Tour",
    },
    "jaxnet.networks.permutation.potts": {"PottsState": "networks.PottsState"},
    "jaxnet.networks.permutation.refractory": {"RefractoryNetwork": "networks.RefractoryNetwork"},
    "jaxnet.networks.permutation.scaled_grids": {
        "ScaledAssignmentGrid": "networks.ScaledAssignmentGrid",
        "ScaledTourGrid": "networks.ScaledTourGrid",
    },
    "jaxnet.networks.permutation.swap": {"SwapState": "networks.SwapState"},
    "jaxnet.networks.permutation.tour_biases": {"TourBiases": "networks.TourBiases"},
    "jaxnet.networks.population_annealing": {"Population": "networks.Population"},
    "jaxnet.networks.replica_sweeps": {"ReplicaEncoding": "networks.ReplicaEncoding"},
    "jaxnet.networks.simulated_bifurcation": {
        "DampedSpinEncoding": "networks._Tuned",
        "Oscillators": "networks.Oscillators",
    },
    "jaxnet.networks.tabu": {"TabuState": "networks.TabuState"},
    "jaxnet.problems.binary.encoding": {"BinaryEncoding": "binary.BinaryEncoding"},
    "jaxnet.problems.binary.graph_coloring": {"ColoringEncoding": "binary.ColoringEncoding"},
    "jaxnet.problems.binary.graph_problem": {"GraphProblem": "binary.GraphProblem"},
    "jaxnet.problems.binary.problem": {"BinaryProblem": "binary.BinaryProblem"},
    "jaxnet.problems.binary.sparse_rows": {"SparseRows": "binary.SparseRows"},
    "jaxnet.problems.convex.affine_subspace": {"AffineSubspace": "convex.Plane"},
    "jaxnet.problems.convex.constraints": {
        "Ball": "convex.Ball",
        "Box": "convex.Box",
        "Cone": "convex.Cone",
        "Constraint": "convex.Constraint",
        "Disc": "convex.Disc",
        "Unconstrained": "convex.Anywhere",
    },
    "jaxnet.problems.convex.embedding": {"VariableSpace": "convex.Space"},
    "jaxnet.problems.convex.program": {"ProgramEncoding": "convex.Embedded"},
    "jaxnet.problems.convex.terms": {
        "AffineComposition": "convex.Mapped",
        "Constant": "convex.Constant",
        "L1": "convex.L1",
        "L2": "convex.L2",
        "LeastSquares": "convex.LeastSquares",
        "Linear": "convex.Linear",
        "MaxNorm": "convex.MaxNorm",
        "Norm": "convex.Norm",
        "Quadratic": "convex.Quadratic",
        "SmoothTerm": "convex.Smooth",
        "Term": "convex.Term",
        "WeightedSum": "convex.Sum",
    },
    "jaxnet.problems.box_encoding": {"BoxEncoding": "problems.Box", "CompressedBoxEncoding": "problems.CompressedBox"},
    "jaxnet.problems.permutation": {
        "PermutationGrid": "problems.PermutationGrid",
        "PermutationProblem": "problems.PermutationProblem",
    },
    "jaxnet.problems.qap": {"AssignmentGrid": "problems.AssignmentGrid"},
    "jaxnet.problems.spin.couplings": {
        "DenseCouplings": "couplings.Dense",
        "LowRankCouplings": "couplings.LowRank",
        "SparseCouplings": "couplings.Neighbours",
    },
    "jaxnet.problems.spin.encoding": {"SpinEncoding": "problems.SpinGrid"},
    "jaxnet.problems.spin.problem": {"SpinProblem": "problems.SpinProblem"},
    "jaxnet.problems.tsp.spacing_grid": {"SpacingTourGrid": "problems.SpacingTourGrid"},
    "jaxnet.problems.tsp.candidate_graph": {"CandidateGraph": "problems.Roads"},
    "jaxnet.problems.tsp.encoding": {
        "CouplingSums": "problems.Sums",
        "LocalInputs": "problems.LocalInputs",
        "TourGrid": "problems.TourGrid",
        "TourNeuronView": "problems.OneNeuron",
    },
    "jaxnet.solving.driver": {"Candidate": "results.Best"},
    "jaxnet.solving.result": {
        "Origin": "results.Origin",
        "ProgramResult": "results.ProgramResult",
        "RestartArrays": "results.Restarts",
    },
    "jaxnet.studies.comparison": {"PairedComparison": "studies.PairedComparison"},
    "jaxnet.studies.paired_tests": {"Estimate": "studies.Estimate", "PairedTest": "studies.PairedTest"},
    "jaxnet.studies.records": {"RestartRecords": "studies.RestartRecords"},
    "jaxnet.studies.scaling": {"ScalingTable": "studies.ScalingTable"},
    "jaxnet.tuning.result": {"Comparison": "tuning.Comparison", "Score": "tuning.Score"},
}

# {stable name of a class: {field name: key in saved files}}, for the fields whose key differs from their name.
STORED_FIELDS: dict[str, dict[str, str]] = {
    "networks.DescentState": {
        "amplitude": "reach",
        "best_x": "best",
        "best_value": "lowest",
        "has_best": "started",
        "gamma": "gain",
        "step_size": "stride",
    },
    "networks.Secant": {"dx": "move", "dg": "stiffening", "rho": "weight"},
    "networks.MoveState": {"positions": "places"},
    "networks.Tour": {"positions": "places"},
    "networks.SwapState": {"gradient": "field"},
    "networks.PottsState": {"jitter_noise": "temper"},
    "networks.ScaledTourGrid": {"critical_temperature": "critical"},
    "networks.ScaledAssignmentGrid": {"critical_temperature": "critical"},
    "networks._Tuned": {"max_eigenvalue": "stiffest"},
    "networks.Teams": {"sorted_indices": "seats", "neighbors": "neighbours"},
    "networks.Wiring": {"group_indices": "group", "color_classes": "teams"},
    "splitting.Stack": {"identity_count": "copies"},
    "splitting.Splitting": {
        "W_transposed": "across",
        "hessian_diagonal": "curved",
        "gradient": "linear",
        "data_scale": "far",
        "has_unbounded_direction": "slides",
        "is_convex": "convex",
        "hessian": "curvature",
    },
    "networks.SplitState": {"adaptation_step": "adapted_at"},
    "learned_metric.Search": {"transformed_u0": "seen", "line_step_count": "run"},
    "learned_metric.Best": {"violation": "excess"},
    "learned_metric.Watch": {
        "mean_step_length": "move",
        "mean_value_change": "change",
        "nonfinite_rate": "stumbles",
        "first_feasible_value": "first_value",
        "initial_step_length": "reach",
        "feasibility_tolerance": "slack",
        "previous_best": "before",
    },
    "learned_metric.MetricState": {"iterate": "search", "statistics": "watch"},
    "memory.Coding": {"is_graded": "graded"},
    "problems.SpinGrid": {"field_scale": "spread", "weak_weight_ratio": "finest"},
    "couplings.Neighbours": {"row_offsets": "first", "row_indices": "owners", "column_indices": "indices"},
    "couplings.Dense": {"has_small_integers": "coarse"},
    "problems.Sums": {"successor_distance": "after", "predecessor_distance": "before"},
    "problems.OneNeuron": {"sums": "felt"},
    "problems.Roads": {
        "distance_table": "table",
        "candidates": "near",
        "candidate_distances": "reach",
        "initial_tour": "first",
    },
    "convex.Plane": {"U_transposed": "across", "rhs": "level", "is_consistent": "consistent"},
    "convex.Space": {"real_indices": "real"},
    "convex.Embedded": {"subspace": "plane"},
    "ConvexProgram": {"equality_epsilon": "rounding"},
    "networks.ComplexState": {"switch_time": "switch"},
}

# {stable name of a class: fields added since its first release}. Digests omit those that are None, and so stay equal.
ADDED_FIELDS: dict[str, tuple[str, ...]] = {
    "Map": ("anneal_span",),
    "TourEnergy": ("diagonal", "local_diagonal", "local_hardening"),
    "Table": ("records",),
    "problems.OneNeuron": ("local_inputs",),
    "energies.PowerOfN": ("reference_size", "min_size"),
    "ChaoticNetwork": ("noise", "noise_decay", "feedback_function", "bias_rate", "bias_noise", "step_momentum"),
}


def get_stored_keys(record_type: type) -> dict[str, str]:
    """Return the entries of `STORED_FIELDS` that apply to `record_type`, including those of its base classes."""
    return {field: key for base in _get_base_names(record_type) for field, key in STORED_FIELDS.get(base, {}).items()}


def get_added_fields(record_type: type) -> list[str]:
    """Return the entries of `ADDED_FIELDS` that apply to `record_type`, including those of its base classes."""
    return [field for base in _get_base_names(record_type) for field in ADDED_FIELDS.get(base, ())]


def _get_base_names(record_type: type) -> list[str]:
    return [get_stable_name(base) or "" for base in record_type.__mro__ if base.__module__.startswith("jaxnet.")]


def get_stable_name(definition: type | FunctionType) -> str | None:
    """Return the stable name of a class or function that jaxnet defines, or None if it has none."""
    name = definition.__name__
    listed_name = STORED_TYPES.get(definition.__module__, {}).get(definition.__qualname__)
    return listed_name or (name if getattr(jaxnet, name, None) is definition else None)


def resolve_stable_name(stable_name: str) -> object:
    """Return the object that has `stable_name`, or None. Only exported and listed modules are imported."""
    for module, classes in STORED_TYPES.items():
        for class_name, listed_name in classes.items():
            if listed_name == stable_name:
                return getattr(importlib.import_module(module), class_name)
    return getattr(jaxnet, stable_name) if stable_name in dir(jaxnet) else None
