import pickle

from paramreg.tasks.image_classifier import ImageClassifier
from paramreg.tasks.language_model import LanguageModel


def unpickled(kind, state):
    task = kind.__new__(kind)
    task.__setstate__(state)
    return task


def test_a_pickled_task_of_an_earlier_release_gets_new_and_renamed_fields():
    task = LanguageModel(width=8, heads=2)
    assert pickle.loads(pickle.dumps(task)) == task
    state = {key: value for key, value in task.__getstate__().items() if key != "base_head_size"}
    assert unpickled(LanguageModel, state) == task
    assert unpickled(ImageClassifier, {"_survey": "fitted"})._statistics == "fitted"
