"""Ready recipes. They use nothing that a user's own task cannot."""

# Each is imported when a config names it, so that one task's extras never burden another.
TASKS = {
    "causal_lm": "paramreg.tasks.causal_lm:CausalLM",
    "image_classifier": "paramreg.tasks.image_classifier:ImageClassifier",
    "language_model": "paramreg.tasks.language_model:LanguageModel",
    "multilabel": "paramreg.tasks.multilabel:Multilabel",
    "tabular": "paramreg.tasks.tabular:Tabular",
}
