import json
import pickle
from pathlib import Path

from sklearn.neural_network import MLPClassifier

from digits.data import split


def fit(config):
    images, _, labels, _ = split()
    model = MLPClassifier((config["hidden_units"],), learning_rate_init=config["learning_rate"], random_state=0)
    for _ in range(config["epochs"]):
        model.partial_fit(images, labels, classes=range(10))
    return model


def save(model, config, folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "weights.pickle").write_bytes(pickle.dumps(model))
    Path(folder, "config.json").write_text(json.dumps(config))


def accuracy(folder):
    _, images, _, labels = split()
    return pickle.loads(Path(folder, "weights.pickle").read_bytes()).score(images, labels)
