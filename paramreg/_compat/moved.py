"""The table of names that have moved since a release.

A key is a path that a release exported, documented or wrote into its pickles, and its value is
today's path. ``"module:name"`` moves one name. ``"module"`` moves every name that the old module
no longer has. The old module need not exist any more. Keep the keys sorted.
"""

MOVED = {
    "paramreg.optim.entries:Entries": "paramreg.optim.entries:OptimizerEntries",
    "paramreg.optim.entries:Entry": "paramreg.optim.entries:OptimizerEntry",
    "paramreg.optim.holdings:Holdings": "paramreg._compat.old_pickles:Holdings",
    "paramreg.optim.saved_state:Counters": "paramreg._compat.old_pickles:Counters",
    "paramreg.registry.info:_Facts": "paramreg._compat.old_pickles:Facts",
    "paramreg.registry.info:_Pending": "paramreg.registry.row_gradients:WaitingRows",
    # A forward hook. `cast` changes nothing in its place, and a new optimizer adds its own hook.
    "paramreg.registry.replicas:_broadcast": "typing:cast",
    "paramreg.registry:load_weights": "paramreg.weights:load_weights",
    "paramreg.registry:save_weights": "paramreg.weights:save_weights",
    "paramreg.tasks.image_classifier.samples:Survey": (
        "paramreg.tasks.image_classifier.samples:ImageStatistics"
    ),
    "paramreg.tasks.tabular.layout:Layout": "paramreg._compat.old_pickles:Unused",
}
