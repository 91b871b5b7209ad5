"""In-context learning experiments on PyTorch Lightning.

The names exported here are the public API. The modules behind them are private, and may move.
"""

from importlib import import_module
from typing import Any

# Imported on first use, so that `icl --help` does not wait for torch.
_EXPORTS = {
    "analysis.activations": ["capture", "patch"],
    "analysis.attribution": ["indirect_effects", "logit_attribution"],
    "analysis.evaluation": ["evaluate"],
    "analysis.extraction": ["extract_rule"],
    "analysis.leaks": ["check_no_leak"],
    "analysis.subspaces": ["learn_subspace", "swap_subspace"],
    "analysis.tables": ["predict_rows"],
    "computer.blocks": ["FunctionBlock"],
    "computer.catalog": ["load_program"],
    "computer.fleq": ["FleqMachine"],
    "computer.products": ["MatrixProduct"],
    "computer.sigmoids": ["SigmoidSum"],
    "computer.solver": ["WiredSGD"],
    "computer.subleq": ["SubleqMachine"],
    "contracts": ["Batch", "Predictor", "Spec"],
    "errors": ["RunFailed", "UsageError"],
    "layers.halting": [
        "ConfidenceHalting",
        "ConvergenceHalting",
        "FixedHalting",
        "HaltingRule",
        "LoopState",
        "OracleHalting",
    ],
    "layers.masks": ["CausalMask", "FullMask", "Mask", "PrefixMask", "WindowMask"],
    "layers.positions": ["LearnedPositions", "NoPositions", "Positions", "RotaryPositions"],
    "models.base": ["Model"],
    "models.completion": ["CompletionTransformer"],
    "models.features": ["FeatureTransformer"],
    "models.loop_schedules": ["FixedLoops", "LoopSchedule", "RampedLoops", "RandomLoops", "TaskLoops"],
    "models.looped": ["LoopedTransformer"],
    "models.optimizers": ["AdamW", "Muon", "Optimizer"],
    "models.schedules": ["RateSchedule"],
    "models.sequence": ["SequenceModel"],
    "models.transformer": ["Transformer"],
    "runs.loading": ["load_run"],
    "solvers": ["rasp"],
    "solvers.base": ["Solver"],
    "solvers.completion": ["CompletionSolver"],
    "solvers.eagle": ["eagle"],
    "solvers.iterative": ["GradientDescent", "NewtonIteration"],
    "solvers.lasso": ["Lasso"],
    "solvers.mechanisms": ["SymbolicSolver"],
    "solvers.networks": ["TrainedNetwork"],
    "solvers.pools": ["OracleLookup", "PoolBayes"],
    "solvers.programs": ["AdditionProgram", "CopyProgram", "ParityProgram", "RaspProgram"],
    "solvers.regression": ["Averaging", "LeastSquares", "NearestNeighbours", "Ridge"],
    "solvers.trees": ["Boosting", "GreedyTree"],
    "tasks.algebra": ["AlgebraTask"],
    "tasks.algorithms": [
        "AdditionTask",
        "BinarySumTask",
        "CopyTask",
        "MultiplicationTask",
        "ParityTask",
        "RecallTask",
        "UniqueSetTask",
    ],
    "tasks.base": ["Score", "Task"],
    "tasks.completion": ["CompletionTask"],
    "tasks.curricula": ["Curriculum", "RampCurriculum"],
    "tasks.functions": [
        "DecisionTrees",
        "FunctionClass",
        "FunctionMixture",
        "LinearClassifiers",
        "LinearFunctions",
        "QuadraticFunctions",
        "ReluNetworks",
        "SparseLinearFunctions",
    ],
    "tasks.length": ["LengthTask"],
    "tasks.points": ["GaussianInputs", "HeavyTailedInputs", "InputDistribution", "SkewedInputs", "SubspaceInputs"],
    "tasks.queries": ["OrthantExamples", "OrthogonalQueries", "QueryShift", "RepeatedQueries"],
    "tasks.regression": ["FunctionTask"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'icl_lightning' has no attribute '{name}'")
    return getattr(import_module(f"icl_lightning.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
