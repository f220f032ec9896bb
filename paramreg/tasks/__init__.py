"""The built-in tasks. They use nothing that a user's own task cannot use."""

# A task is imported only when a config names it, so its optional dependencies stay optional.
TASKS = {
    "causal_lm": "paramreg.tasks.causal_lm:CausalLM",
    "image_classifier": "paramreg.tasks.image_classifier:ImageClassifier",
    "language_model": "paramreg.tasks.language_model:LanguageModel",
    "multilabel": "paramreg.tasks.multilabel:Multilabel",
    "tabular": "paramreg.tasks.tabular:Tabular",
}
